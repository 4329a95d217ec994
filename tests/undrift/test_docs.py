import re
import runpy

import pytest
from helpers import REPOSITORY

from conf import schema
from conf.compose import compose
from conf.defaults import shipped_block
from conf.groups import GROUPS, shipped
from conf.validation import flatten

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
SETTINGS = REPOSITORY / "docs/reference/settings.md"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(REPOSITORY / "docs/generate_settings.py"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_page_is_current(generator):
    assert SETTINGS.read_text(encoding="utf-8") == generator["page"](), "run `make docs`"


def test_every_setting_is_described():
    keys = {key for key in flatten(compose([]).model_dump()) if key.split(".")[0] not in GROUPS}
    for group in GROUPS:
        keys |= {f"{group}.{k}" for choice in shipped(group) for k in shipped_block(group, choice)}
    keys -= {
        "experiment",
        "strategy._target_",
        "aggregator._target_",
        *(f"{g}.name" for g in GROUPS),
    }
    described = re.findall(r"(?m)^\| `([\w.]+)` \|.*\. \|$", SETTINGS.read_text(encoding="utf-8"))
    assert set(described) == keys | {"model.head", "task.sites"}


def test_a_setting_without_a_docstring_is_refused(generator):
    class Bare(schema.Settings):
        rate: float

    with pytest.raises(ValueError, match="rate needs a docstring"):
        generator["_meaning"](Bare, "rate")


def test_every_relative_link_resolves():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(REPOSITORY)}: {link}")
    assert not broken


@pytest.mark.parametrize(
    ("guide", "example"),
    [
        ("own-strategy", "examples/fedrs.py"),
        ("own-strategy", "strategies/moon.py"),
        ("own-strategy", "strategies/fedsam.py"),
        ("own-objective", "examples/counts.py"),
    ],
)
def test_a_guide_quotes_its_example_as_it_is(guide, example):
    text = (REPOSITORY / f"docs/guides/{guide}.md").read_text(encoding="utf-8")
    quoted = re.search(rf"(?s){example}\):\s+```python\n(.*?)```", text)[1]
    assert quoted in (REPOSITORY / example).read_text(encoding="utf-8")
