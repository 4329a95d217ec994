"""The commands that train in a simulation, and compare the runs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from conf.errors import DIVERGED, BadInputError, RunFailedError
from undrift.cli import imports
from undrift.cli.arguments import Multirun, RunFolder, Settings

if TYPE_CHECKING:
    from conf.overrides import Overrides


def run(
    settings: Settings,
    multirun: Multirun = False,
    may_diverge: Annotated[
        bool, Option("--may-diverge", help="Exit with 0 if training diverges.")
    ] = False,
) -> int:
    """Train, in one run or a multirun.

    Example: undrift run -m experiment=digits strategy=fedavg,scaffold seed=0,1,2
    """
    if multirun and may_diverge:
        raise BadInputError("--may-diverge is for a single run")
    if multirun:
        return _run_all(settings)
    try:
        _run_one(_single(settings))
    except RunFailedError as error:
        if not (may_diverge and DIVERGED in str(error)):
            raise
        print(error, file=sys.stderr)
    return 0


def resume(folder: RunFolder, settings: Settings) -> None:
    """Go on from a run's last checkpoint."""
    _run_one(_single(settings) | {"resume": str(folder)})


def sweep(
    settings: Settings,
    trials: Annotated[int | None, Option(help="For each strategy.  [default: 20]")] = None,
    seeds: Annotated[int, Option(help="Fresh ones for the best settings.")] = 5,
    export_wandb: Annotated[
        Path | None, Option(metavar="DIR", help="Only write wandb sweeps.")
    ] = None,
) -> int:
    """Tune on validation data, then run the best on fresh seeds.

    Example: undrift sweep strategy=fedavg,scaffold 'local.lr=interval(0.01,1)'
    """
    from undrift.experiments.sweep import command

    root, status = command.sweep(settings, trials, seeds, export_wandb)
    if root:
        report(root)
    return status


def report(
    folder: Annotated[Path, Argument(metavar="DIR")],
    metric: Annotated[str | None, Option(help="A key of summary.json to rank by.")] = None,
    target: Annotated[float | None, Option(help="The score to count rounds to.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="METHOD", help="Of the exports.  [default: fedavg]")
    ] = None,
) -> None:
    """Compare the runs below a folder."""
    from undrift.report.comparison import compare
    from undrift.report.writing import write_report

    comparison = compare(folder, metric=metric)
    print(f"\n{comparison}\n\nReport: {write_report(comparison, folder, target, baseline)}")


def _single(settings: list[str]) -> "Overrides":
    from conf.overrides import parse
    from undrift.experiments.launching import split_launcher

    settings, launcher = split_launcher(settings)
    if launcher:
        raise BadInputError(f"{launcher[0]} is for a multirun; add -m")
    return parse(settings)[0]


def _run_one(overrides: "Overrides") -> None:
    workers = overrides.get("workers")
    if isinstance(workers, int) and workers > 1 and overrides.get("engine") != "flower":
        from undrift.engines.workers import start_early

        start_early(workers)
    imports.load("undrift.engines.running")
    from server_app.observers.console import describe_summary
    from server_app.startup.resuming import config_for
    from undrift.engines import running

    print(describe_summary(running.run(config_for(overrides))))


def _run_all(settings: list[str]) -> int:
    from conf.overrides import parse
    from undrift.experiments.launching import split_launcher

    settings, launcher = split_launcher(settings)
    jobs = parse(settings, multirun=True)
    imports.load("undrift.engines.running")
    from undrift.experiments.multirun import run_all

    root, status = run_all(jobs, launcher)
    if any(root.glob("*/config.yaml")):
        report(root)
    return status
