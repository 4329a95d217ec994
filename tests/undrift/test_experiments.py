"""Multiruns on Hydra's launchers, and sweeps."""

import json
import shlex
import shutil
from pathlib import Path

import optuna
import psutil
import pytest
from helpers import metrics_of, run_on, summary_of
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.groups import shipped
from conf.overrides import as_arguments, parse
from server_app import run_loop
from undrift.experiments.sweep.search import trials_for
from undrift.experiments.sweep.space import read_studies, with_preset

SMALL = ["clients=3", "rounds=4"]
SWEEP = [
    "sweep",
    *SMALL,
    "strategy=fedavg,fedprox",
    "strategy.mu=0.01,1",
    "local.lr=tag(log,interval(1e-3,1))",
]


def trials_in(folder):
    return json.loads(Path(folder, "sweep.json").read_text())["trials"]


def interrupt_after(monkeypatch, rounds):
    left, play = iter(range(rounds, -1, -1)), run_loop.run_round

    def run_or_stop(*arguments):
        if next(left, None) == 0:
            raise KeyboardInterrupt
        return play(*arguments)

    monkeypatch.setattr(run_loop, "run_round", run_or_stop)


@pytest.mark.parametrize(
    "launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.slow)]
)
def test_launched_jobs_equal_lone_runs_and_outlive_a_failed_one(cli, launcher):
    status, _ = cli(
        "run", "-m", *SMALL, "local.lr=1e12,0.1", f"hydra/launcher={launcher}", "out=my runs"
    )
    assert (status, summary_of("my runs/0-local.lr=1000000000000.0")["status"]) == (1, "failed")
    alone = run_on(" ".join(SMALL))["weights_sha256"]
    assert summary_of("my runs/1-local.lr=0.1")["weights_sha256"] == alone


def test_the_same_command_skips_what_finished_and_resumes_what_broke(cli, monkeypatch):
    interrupt_after(monkeypatch, 6)
    assert cli("run", "-m", *SMALL, "seed=0,1,2")[0] == 130
    [root] = Path("runs").iterdir()
    before = metrics_of(root / "0-seed=0"), metrics_of(root / "1-seed=1")
    status, printed = cli("run", "-m", *SMALL, "seed=0,1,2")
    assert (status, printed.count("done before"), "3/3" in printed) == (0, 1, True)
    assert (metrics_of(root / "0-seed=0"), metrics_of(root / "1-seed=1")[:2]) == before
    assert (
        summary_of(root / "1-seed=1")["weights_sha256"]
        == run_on("clients=3 rounds=4 seed=1")["weights_sha256"]
    )
    assert cli("run", "-m", *SMALL, "seed=3,2,1,0", f"out={root}")[1].count("done before") == 3


def test_a_bug_in_one_strategy_does_not_stop_the_rest(cli):
    targets = "strategy._target_=own_strategies.Crashing,strategies.fedavg.FedAvg"
    status, printed = cli("run", "-m", *SMALL, targets, "out=m")
    assert (status, "0/1" in printed, "1/1" in printed) == (1, True, True)


@pytest.mark.slow
def test_a_sweep_gives_equal_trials_prunes_and_ends_on_fresh_seeds(cli):
    status, printed = cli(*SWEEP, "--trials=8", "--seeds=2", "out=s")
    trials = trials_in("s")
    assert (status, [trial["strategy"] for trial in trials]) == (
        0,
        ["fedavg"] * 8 + ["fedprox"] * 8,
    )
    assert {len(trial["settings"]) for trial in trials[:8]} == {1}
    assert {trial["outcome"] for trial in trials} == {"completed", "pruned"}
    assert len(optuna.load_study(study_name="fedavg", storage="sqlite:///s/study.db").trials) == 8

    command = next(line for line in printed.splitlines() if "undrift run" in line)
    cli(*shlex.split(command)[1:], "out=again")
    assert summary_of("again")["val_accuracy"] == max(trial["value"] or 0 for trial in trials[:8])
    [problem] = json.loads(Path("s/comparison.json").read_text())["problems"]
    assert [method["seeds"] for method in problem["methods"]] == [[1, 2], [1, 2]]


@pytest.mark.slow
def test_an_interrupted_sweep_ends_as_an_unbroken_one_and_can_grow(cli, monkeypatch):
    cli(*SWEEP, "--trials=3", "--seeds=0", "out=whole")
    interrupt_after(monkeypatch, 10)
    assert cli(*SWEEP, "--trials=3", "--seeds=1", "out=odd ?#%20")[0] == 130
    assert cli(*SWEEP, "--trials=3", "--seeds=1", "out=odd ?#%20")[0] == 0
    assert trials_in("odd ?#%20") == trials_in("whole")
    shutil.move("odd ?#%20", "s")
    assert (cli(*SWEEP, "--trials=6", "--seeds=1", "out=s")[0], len(trials_in("s"))) == (0, 12)
    assert len(list(Path("s/best").glob("*/summary.json"))) == 2
    assert "other settings" in cli(*SWEEP, "rounds=5", "out=s")[1]


def test_a_diverging_trial_is_recorded_and_the_search_goes_on(cli):
    assert cli("sweep", *SMALL, "local.lr=1e12,0.1", "--trials=2", "--seeds=0", "out=s")[0] == 0
    assert {trial["outcome"] for trial in trials_in("s")} == {"completed", "failed"}


def test_the_ag_news_study_tunes_nothing_that_changes_the_problem():
    arguments, trials = with_preset(["study=ag_news"])
    studies = read_studies(arguments)
    assert (len(studies), sum(trials_for(studies, trials))) == (12, 20)
    assert {tuple(study.space) for study in studies} == {
        ("local.epochs", "fraction", "local.lr", "strategy.mu")
    }


@pytest.mark.parametrize("name", shipped("experiment"))
def test_every_preset_composes(name):
    assert compose([f"experiment={name}"]).experiment == name


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sweep strategy=fedavg,scaffold", "nothing to tune"),
        ("sweep partition.alpha=interval(0.1,1)", "changes the problem"),
        ("sweep local.lr=interval(0,1)", "greater than 0"),
        ("sweep local.lr=tag(log,interval(0,1))", "local.lr"),
        ("sweep local.lr=0.1,1 seed=0,1", "cannot search over seed"),
        ("sweep local.lr=0.1,1 task.validation=0", "validation data"),
        ("sweep local.rate=0.1,1", "unknown key"),
        ("sweep local.lr=0.1,1 clients=2,3,4 --trials=2", "cannot cover 3 problems"),
        ("sweep local.lr=0.1,1 task=digits,regression", "follows one score"),
        ("sweep study=none", "unknown study"),
        ("run -m hydra/launcher=rq", "unknown hydra/launcher"),
        ("run -m hydra/launcher=joblib hydra.launcher.jobs=2", "hydra.launcher.jobs"),
        ("run -m hydra/launcher=joblib hydra.launcher.n_jobs=0", "n_jobs=0"),
        ("run hydra/launcher=joblib", "add -m"),
    ],
)
def test_bad_input(cli, arguments, words):
    status, printed = cli(*arguments.split())
    assert (status, printed.count("\n"), words in printed) == (2, 1, True), printed
    assert not Path("runs").exists()


@given(
    st.one_of(
        st.text("a1 .,'\"\\/=é-[", min_size=1),
        st.floats(allow_nan=False, allow_infinity=False),
        st.none(),
        st.booleans(),
    )
)
def test_a_printed_command_reads_back_as_its_settings(value):
    overrides = {"strategy.x": value, "strategy.y": [value, 2]}
    assert parse(as_arguments(overrides)) == [overrides]


@pytest.mark.slow
def test_memory_levels_off_and_runs_leave_no_workers_behind():
    sizes, process = [], psutil.Process()
    settings = (
        "model=mlp model.hidden=2000 strategy=scaffold clients=200 fraction=0.05 eval_every=30"
    )
    run_on(f"{settings} rounds=30", observers=[lambda *_: sizes.append(process.memory_info().rss)])
    assert sizes[-1] - sizes[9] < 30e6  # the variates of the clients met since then take 50 MB
    workers = []
    for _ in range(5):
        run_on("rounds=1 workers=2")
        workers.append({child.pid for child in process.children()})
    assert workers[-1] <= workers[0]


def test_a_sweep_covers_a_grid_and_outlives_a_combination_that_is_refused(cli):
    grid = ["local.optimizer=sgd,adamw", "local.momentum=0,0.99999"]
    assert cli("sweep", *SMALL, *grid, "--trials=4", "--seeds=0", "out=s")[0] == 0
    outcomes = {tuple(trial["settings"].values()): trial["outcome"] for trial in trials_in("s")}
    assert (len(outcomes), outcomes["adamw", 0.99999]) == (4, "failed")


def test_a_sweep_never_makes_the_site_a_feature():
    given = "task=table task.path=t.csv task.label=y partition=natural,iid partition.column=site local.lr=1,2"
    assert read_studies(given.split())[1].overrides({"local.lr": 1})["task.ignore"] == ["site"]


def test_a_job_that_is_refused_before_round_one_is_in_the_report(cli):
    status, printed = cli(
        "run", "-m", *SMALL, "strategy=fedavg,ifca", "strategy.clusters=5", "out=m"
    )
    assert (status, "ifca failed: strategy.clusters=5" in printed.partition("Left out")[2]) == (
        2,
        True,
    )
