"""A sweep from start to end: search, the best settings on fresh seeds, and the report."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from conf.compose import compose_jobs
from conf.errors import BadInputError, RunFailedError
from conf.overrides import MAX_JOBS, Overrides, as_arguments, parse
from server_app.startup.resuming import identity
from server_app.storage.run_folder import RunFolder
from task.loading.data import loading_once
from undrift.experiments.launching import Launcher, split_launcher
from undrift.experiments.multirun import rules_of_earlier_runs, run_all
from undrift.experiments.sweep.export import export_sweeps
from undrift.experiments.sweep.search import Search
from undrift.experiments.sweep.space import read_studies, with_preset
from undrift.report.gathering import TRIALS

DEFAULT_TRIALS = 20


@loading_once()
def sweep(
    arguments: Sequence[str], trials: int | None, seeds: int, export: Path | None
) -> tuple[Path | None, int]:
    """Return the folder to report on, if there is one, and the exit status."""
    arguments, preset_trials = with_preset(arguments)
    arguments, launcher = split_launcher(arguments)
    trials = (preset_trials or DEFAULT_TRIALS) if trials is None else trials
    if not (1 <= trials <= MAX_JOBS and 0 <= seeds <= MAX_JOBS):
        raise BadInputError(f"--trials must be 1 to {MAX_JOBS:,}, and --seeds 0 to {MAX_JOBS:,}")
    outs = parse([argument for argument in arguments if argument.startswith("out=")])[0]
    studies, given = read_studies(arguments), [word.partition("=")[0] for word in arguments]
    if rules := rules_of_earlier_runs(outs.get("out"), (each.config for each in studies), given):
        studies = read_studies([*as_arguments(rules), *arguments])
    if not any(study.space for study in studies):
        raise BadInputError(
            "there is nothing to tune; give a setting several values, or a range such as "
            "'local.lr=tag(log,interval(0.01,1))'"
        )
    if export:
        print(
            *(f"wandb sweep {shlex.quote(str(p))}" for p in export_sweeps(studies, trials, export)),
            sep="\n",
        )
        return None, 0
    search = Search(studies)
    launching = Launcher(launcher, 1, search.root)
    with launching.cluster([study.config for study in studies], search.root) as cluster:
        best, status = search.run(trials, cluster), 0
    if not best:
        raise RunFailedError("no trial completed")
    _set_aside(search.root, best, seeds)
    if seeds:
        fresh = [studies[0].config.seed + 1 + number for number in range(seeds)]
        jobs = [
            overrides | {"seed": seed, "out": str(search.root / "best")}
            for overrides in best
            for seed in fresh
        ]
        status = run_all(jobs, launcher)[1]
    print("\nThe best settings:", *(entry["command"] for entry in search.best), sep="\n  ")
    found = {(entry["strategy"], entry["problem"]) for entry in search.best}
    for study in studies:
        if (study.strategy, study.problem) not in found:
            print(f"No trial of {study.name} completed")
            status = 1
    return search.root, status


def _set_aside(root: Path, best: Sequence[Overrides], seeds: int) -> None:
    """More trials may find other winners. The earlier ones' runs then join the trials."""
    for path in sorted((root / "best").glob("*/config.yaml")):
        stored = RunFolder(path.parent).read()
        jobs = [
            overrides
            | {
                "seed": stored.config.seed,
                "clients": overrides.get("clients", stored.config.clients),
            }
            for overrides in best
        ]
        wanted = {identity(config) for _, config in compose_jobs(jobs)}
        if (
            identity(stored.config) not in wanted
            or stored.config.seed > best[0].get("seed", 0) + seeds
        ):
            path.parent.rename(root / TRIALS / f"former-best-{stored.run_id}")
