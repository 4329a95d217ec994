"""Run each command that Undrift prints, as a user would paste it."""

import ast
import contextlib
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from helpers import REPOSITORY, odd_and_even_sites, run_on

from task.targets import OUR_PACKAGES
from undrift.cli import app
from undrift.engines.flower_tools import free_port
from undrift.engines.local import LocalGrid
from undrift.engines.processes import supervised

NAMES = ["Hospital (north)", "St Mary's, east", "$x y"]
TABLE = "task=table task.sites=sites task.label=y model=linear rounds=1"


def commands_in(printed):
    lines = re.findall(r"(?m)(?:^|: +|  )(undrift [a-z]+ .*)$", printed)
    return [shlex.split(part)[1:] for line in dict.fromkeys(lines) for part in line.split(" && ")]


@pytest.fixture
def paste(cli):
    """Run a command, and then those that it prints. Returns the latter."""

    def run(words):
        words = [f"sites/{NAMES[0]}.csv" if word == "FILE" else word for word in words]
        if words[0] == "choose":
            words += ["--budget=0.1s", "--trials=1"]
        if words[:2] == ["deploy", "init"]:
            words += [f"--port={free_port()}", f"--control-port={free_port()}"]
        status, printed = cli(*words)
        assert status == 0, (words, printed)
        return printed

    def follow(first, skip=lambda words: False):
        commands = commands_in(run(shlex.split(first)))
        assert commands
        for words in commands:
            if not skip(words):
                run(words)
        return commands

    random = np.random.default_rng(0)
    Path("sites").mkdir()
    for name in NAMES:
        x, noise = random.normal(size=(2, 150))
        pd.DataFrame({"x": x, "y": 1 * (x > noise)}).to_csv(f"sites/{name}.csv", index=False)
    follow.run = run
    return follow


def test_every_command_that_a_message_names_exists():
    root, named = typer.main.get_command(app), set()
    for file in (f for package in OUR_PACKAGES for f in (REPOSITORY / package).rglob("*.py")):
        if "undrift " in (source := file.read_text()):
            texts = (n.value for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Constant))
            for text in texts:
                named |= {*re.findall(r"(?:^|`|: |with )undrift ([a-z]+)(?: ([a-z]+))?", str(text))}
    assert {first for first, _ in named} <= root.commands.keys()
    below = {second for first, second in named if first == "deploy" and second}
    assert {"init", "run"} <= below <= root.commands["deploy"].commands.keys()


@pytest.mark.parametrize("strategy", ["fedavg", "ditto"])
def test_the_next_step_after_a_deployed_run(paste, cli, strategy):
    sites = odd_and_even_sites()
    run_on(f"rounds=1 strategy={strategy} out=d", LocalGrid(sites))
    commands = commands_in(cli("report", "d")[1])
    assert [words[0] for words in commands] == (["predict"] if strategy == "fedavg" else [])
    for words in commands:
        paste.run([sites[0]["data"] if word == "FILE" else word for word in words])


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        f"run -m {TABLE} fold=0,1",
        f"run -m {TABLE} fold=0,1 strategy=newton task.validation=0",
        f"run -m {TABLE} fold=0,1 strategy=fedavg,local",
        f"run -m {TABLE} clients=1 seed=0,1",
        f"run -m {TABLE} refit=none,ridge 'out=a folder'",
        f"run -m {TABLE} aggregator=mean,median codec=none,topk",
        "run -m clients=3 rounds=1 strategy=ditto,fedavg strategy.strength=0.1,1",
        f"sweep {TABLE} 'local.lr=interval(0.01,1)' --trials 2 --seeds 2",
        "new strategy pasted",
        "new aggregator pasted_rule",
    ],
)
def test_the_next_step(paste, first):
    paste(first)


@pytest.mark.slow
def test_a_personal_winner_and_an_adapted_model_predict(paste):
    paste.run(["run", "-m", *TABLE.split(), "strategy=local", "seed=range(3)", "out=d/local"])
    poor = ["rounds=1", "model=linear", "local.lr=1e-9", "seed=range(3)", "out=d/poor"]
    paste.run(["run", "-m", *TABLE.split()[:3], *poor])
    paste("report d")
    paste.run(["run", *TABLE.split(), "out=r"])
    paste("personalize r FILE")


@pytest.mark.slow
def test_an_interrupted_run_goes_on(paste, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_on("rounds=2 out=r", observers=[interrupt])
    [words] = commands_in(caplog.text)
    assert "completed after 2 rounds" in paste.run(words)


@pytest.mark.slow
def test_a_choices_commands_take_any_site_name(paste):
    commands = paste(f"choose {TABLE} strategy=ditto", lambda words: words[:2] == ["deploy", "run"])
    assert {"choose", "export", "deploy"} <= {words[0] for words in commands}
    [choice] = Path("runs").glob("*/choice.json")
    paste.run(commands_in(json.loads(choice.read_text())["commands"]["predict"])[0])
    assert all(Path("federation", f"site-{name}").is_dir() for name in NAMES)


@pytest.mark.slow
def test_a_choice_is_deployed_by_the_printed_scripts(paste):
    printed = paste.run(["choose", "clients=3", "rounds=1", "strategy=fedavg"])
    init, train = (words for words in commands_in(printed) if words[0] == "deploy")
    printed = paste.run([*init[:-1], "Hospital (north),b's"])
    scripts = [shlex.split(line[17:]) for line in printed.splitlines() if "start.sh" in line]
    assert len(scripts) == 3
    rehearse = next(words for words in commands_in(printed) if words[1] == "local")
    assert "completed" in paste.run(rehearse)
    with contextlib.ExitStack() as running:
        for number, script in enumerate(scripts):
            running.enter_context(
                supervised([f"./{script[0]}"], Path(f"{number}.log").resolve(), os.environ)
            )
        assert "completed" in paste.run(train)
