"""`undrift run -m`: every job in turn, then their comparison."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from conf.compose import compose_jobs
from conf.errors import BadInputError, UndriftError
from conf.overrides import Overrides
from server_app.console import describe_summary, show_log
from server_app.run_folder import RunFolder, new_folder
from server_app.setup import check_simulation
from undrift.comparison import format_table, plot_curves
from undrift.engines import run

NAME_LENGTH = 100


def run_all(jobs: Sequence[Overrides]) -> int:
    """Return the exit status: 0 if every job completed."""
    if jobs[0].get("resume"):
        raise BadInputError("resume takes one run, not a multirun")
    swept = [key for key in jobs[0] if any(job[key] != jobs[0][key] for job in jobs)]
    composed = compose_jobs(jobs)
    for _, config in composed:
        check_simulation(config)
    root = Path(composed[0][1].out or new_folder("multirun"))
    for earlier in root.glob("*/config.yaml"):
        raise BadInputError(f"{earlier.parent} already holds a run; choose another out")

    show_log(logging.WARNING)
    groups: dict[str, list[RunFolder]] = {}
    status = 0
    for number, (applied, config) in enumerate(composed):
        words = [f"{key}={applied[key]}" for key in swept if key in applied]
        name = re.sub(r"[^\w=.+-]", "_", "-".join([str(number), *words]))[:NAME_LENGTH]
        folder = RunFolder(root / name)
        try:
            outcome = describe_summary(run(config.model_copy(update={"out": str(folder.path)})))
        except UndriftError as error:
            outcome, status = f"failed: {error.with_notes()}", max(status, error.exit_status)
        print(f"[{number + 1}/{len(composed)}] {' '.join(words)}: {outcome}", flush=True)
        label = " ".join(word for word in words if not word.startswith("seed="))
        groups.setdefault(label or config.strategy["name"], []).append(folder)

    print(f"\n{format_table(groups)}\n\nRuns: {root}")
    if plot_curves(groups, root / "curves.png"):
        print(f"Learning curves: {root / 'curves.png'}")
    return status
