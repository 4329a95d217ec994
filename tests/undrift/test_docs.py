import re
import runpy
import shlex

import pytest
import torch
from helpers import REPOSITORY
from mkdocs.commands.build import build
from mkdocs.config import load_config

import undrift
from conf import schema
from conf.compose import compose
from conf.defaults import shipped_block
from conf.groups import GROUPS, shipped
from conf.validation import flatten
from undrift.cli import COMMANDS, DEPLOY_COMMANDS

DOCS = REPOSITORY / "docs"
PAGES = sorted(DOCS.rglob("*.md"))


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "settings_page.py"))


def test_the_manual_builds_whole_and_needs_no_network(tmp_path):
    """The build is strict, so it fails on a broken link or anchor, or a page outside the menu."""
    config = load_config(str(REPOSITORY / "mkdocs.yml"), site_dir=str(tmp_path))
    config.plugins.on_startup(command="build", dirty=False)
    build(config)

    pages = {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html")}
    assert not re.findall(r'<(?:script|link|img)[^>]+"(?:https?:)?//[^"]*', "".join(pages.values()))
    shown = set(re.findall(r'<h\d id="([\w.]+)"', pages["hooks"] + pages["python-api"]))
    assert {f"undrift.{name}" for name in undrift.__all__} <= shown
    assert {"aggregate", "settle", "likelihood", "respond"} <= {n.split(".")[-1] for n in shown}
    assert pages["commands"].count("Usage: undrift ") == len(COMMANDS) + len(DEPLOY_COMMANDS)
    assert "<code>local.lr</code>" in pages["settings"]


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text(encoding="utf-8")
    assert not [page for page in PAGES if f"({page.relative_to(REPOSITORY)})" not in readme]


def test_every_setting_is_described(generator):
    keys = {key for key in flatten(compose([]).model_dump()) if key.split(".")[0] not in GROUPS}
    for group in GROUPS:
        keys |= {f"{group}.{k}" for choice in shipped(group) for k in shipped_block(group, choice)}
    keys -= {
        "experiment",
        "strategy._target_",
        "aggregator._target_",
        *(f"{g}.name" for g in GROUPS),
    }
    described = re.findall(r"(?m)^\| `([\w.]+)` \|.*\. \|$", generator["tables"]())
    assert set(described) == keys | {"model.head", "task.sites"}


def test_a_setting_without_a_docstring_is_refused(generator):
    class Bare(schema.Settings):
        rate: float

    with pytest.raises(ValueError, match="rate needs a docstring"):
        generator["_meaning"](Bare, "rate")


def test_every_strategy_is_in_the_tables_of_algorithms():
    text = (DOCS / "reference/algorithms.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"(?m)^\| \[?`(\w+)`", text)) - {"strategy"}
    assert listed == set(shipped("strategy"))


def test_the_guides_quote_their_examples_as_they_are():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    quotes = dict(re.findall(r"(?s)\(\.\./\.\./([\w/]+\.py)\):\s+```python\n(.*?)```", text))
    assert {"examples/fedrs.py", "examples/counts.py", "examples/histogram.py"} <= set(quotes)
    for example, quoted in quotes.items():
        assert quoted in (REPOSITORY / example).read_text(encoding="utf-8"), example


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def follow(guide, module, folder):
    """Save the block that a guide gives for a module, and run the command below it."""
    text = (DOCS / f"guides/{guide}.md").read_text(encoding="utf-8")
    found = re.search(rf"(?s)In `{module}\.py`:\s+```python\n(.*?)```\s+undrift run ([^\n]*)", text)
    (folder / f"{module}.py").write_text(found[1], encoding="utf-8")
    return undrift.run(*shlex.split(found[2]), rounds=3, out=folder / "run")


def test_the_guides_feddyn_is_feddyn(folder):
    ours = follow("own-strategy", "dyn", folder).model().state_dict()
    built_in = undrift.run(strategy="feddyn", rounds=3, out=folder / "built-in").model()
    torch.testing.assert_close(ours, built_in.state_dict())


@pytest.mark.parametrize("module", ["nets", "loaders"])
def test_the_guides_model_and_loader_learn(module, folder):
    summary = follow("own-model", module, folder).summary
    assert summary["test_accuracy"] > summary["constant"]["test_accuracy"] + 0.1
