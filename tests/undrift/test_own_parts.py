"""`undrift new`, and the Python API."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import metrics_of, summary_of

import undrift


@pytest.mark.parametrize(("group", "name"), [("strategy", "my_idea"), ("aggregator", "my_rule")])
def test_a_new_part_passes_its_test_resumes_and_is_listed_and_reported(cli, group, name):
    assert cli("new", group, name)[0] == 0
    runpy.run_path(f"test_{name}.py")["test_conformance"]()
    plain = {"strategy": "fedavg", "aggregator": "mean"}[group]
    status, printed = cli("run", "-m", f"{group}={name},{plain}", "rounds=2", "clients=3", "out=m")
    assert (status, printed.count(name) > 1) == (0, True)
    assert cli("resume", f"m/0-{group}={name}", "rounds=3")[0] == 0
    assert f"{name}(yours)" in cli("list")[1]
    assert len(metrics_of(f"m/0-{group}={name}")) == 3


def test_an_edited_strategy_is_run_again(cli):
    cli("new", "strategy", "reworked")
    for edit in ("", "", "# changed\n"):
        Path("reworked.py").write_text(Path("reworked.py").read_text() + edit)
        cli("run", "-m", "strategy=reworked", "rounds=0")
    assert (
        len(list(Path("runs").iterdir())) == len(undrift.compare("runs").problems[0].methods) == 2
    )


@pytest.mark.parametrize("name", ["My-Idea", "none", "fedavg", "numpy", "task", "../up", "kept"])
def test_a_name_that_will_not_do_is_refused_and_nothing_is_written(cli, name):
    Path("kept.yaml").write_text("mine")
    assert cli("new", "strategy", name)[0] == 2
    assert [path.name for path in Path().iterdir()] == ["kept.yaml"]


def test_a_broken_yaml_gets_one_message(cli):
    Path("odd.yaml").write_text("# @package strategy\n_target_: [a\n")
    status, printed = cli("run", "strategy=odd")
    assert (status, printed.count("\n"), "odd.yaml" in printed) == (2, 1, True)


def test_the_python_api_runs_loads_and_compares():
    runs = [
        undrift.run("local.lr=0.2", rounds=2, seed=seed, out=Path("d", str(seed)))
        for seed in (0, 1)
    ]
    assert runs[0] == undrift.load_run("d/0")
    assert (runs[0].summary, runs[0].config["local"]["lr"]) == (summary_of("d/0"), 0.2)
    assert runs[0].model()(torch.zeros(5, 64)).shape == (5, 10)
    assert len(undrift.run(resume="d/0", rounds=3).metrics) == 3
    assert len(undrift.compare(*(run.path for run in runs)).problems[0].methods) == 2
    with pytest.raises(undrift.BadInputError, match="did you mean rounds"):
        undrift.run(round=2)


def test_list_and_new_import_nothing_slow():
    script = (
        "import sys, undrift.cli; undrift.cli.main(['list']); undrift.cli.main(['new', 'strategy', 'a']);"
        "sys.exit(bool({'torch', 'numpy', 'hydra', 'flwr'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_a_class_with_only_fedproxs_mu_takes_fedproxs_block():
    assert undrift.run(
        "strategy=fedprox", "strategy._target_=own_strategies.OnlyMu", rounds=0
    ).summary
