"""`undrift deploy run -m`: every job that is not yet done, in one Flower run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from conf.errors import BadInputError
from conf.overrides import parse
from conf.schema import Config
from server_app.observers.console import show_log
from server_app.startup.simulation import Checked
from undrift.experiments.launching import split_launcher
from undrift.experiments.multirun import plan, run_job, still_to_run
from undrift.studies.backend import Backend, CutOffError


def run_all(backend: Backend, arguments: Sequence[str]) -> tuple[Path, int]:
    """Return the multirun's folder, and the exit status: 0 if every job completed."""
    arguments, launcher = split_launcher(arguments)
    if launcher:
        raise BadInputError("a federation's sites do the work, so it takes no launcher")
    jobs = parse(arguments, multirun=True)
    backend.adapted(dict.fromkeys(jobs[0]))  # which says which of them have no effect

    def check(config: Config) -> Checked:
        """Every site checks every job against its policy, before any trains."""
        told = backend.prepare(config).participants
        return Checked(len(told.clients), told.fingerprint, told.validation_rows)

    show_log(logging.WARNING)
    root, planned = plan(jobs, check)
    backend.folder(root, "multirun")
    ends = [run_job(planned[n], backend.train, CutOffError) for n in still_to_run(planned)]
    return root, max((status for status, _ in ends), default=0)
