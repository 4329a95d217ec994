"""Carry out a study on local files, or on a running federation."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from conf.compose import compose_jobs
from conf.errors import SITE_ABSENT, BadInputError, RunFailedError
from conf.overrides import parse
from task.loading.data import loading_once
from undrift.studies.backend import Backend
from undrift.studies.local_backend import LocalBackend

log = logging.getLogger("undrift")

MOST_RESTARTS = 10

Result = TypeVar("Result")
Study = Callable[[Backend, Sequence[str]], Result]
"""Takes the back end and the KEY=VALUE arguments. If a server or site restarts, the study is
called again, so it must skip or repeat what it has done, and let a `RunFailedError` pass."""


def conduct(
    study: Study[Result],
    arguments: Sequence[str],
    federation: Path | None = None,
    sites: str | None = None,
) -> Result:
    """`federation` is a deployment's folder, and `sites` names some of its sites, as in A,B."""
    with tempfile.TemporaryDirectory(prefix="undrift-") as scratch, loading_once():
        if federation:
            return _on_federation(study, arguments, Path(scratch), federation, sites)
        if sites:
            raise BadInputError("sites names those of a federation; for files, give task.sites")
        return study(LocalBackend(Path(scratch)), arguments)


def _on_federation(
    study: Study[Result], arguments: Sequence[str], scratch: Path, path: Path, sites: str | None
) -> Result:
    # Flower's server is slow to import.
    from undrift.deploy.folder import Deployment, names_in
    from undrift.deploy.server.history import RunHistory
    from undrift.deploy.server.training import for_deployment, in_one_run
    from undrift.studies.deployed_backend import TIMEOUTS, DeployedBackend

    deployment = Deployment.open(path)
    wanted = {*map(deployment.find, names_in(sites))} if sites else deployment.clients()
    waiting = parse(
        [a for a in arguments if a.partition("=")[0].removeprefix("faults.") in TIMEOUTS]
    )
    faults = compose_jobs([for_deployment(waiting[0])])[0][1].faults
    history = RunHistory(deployment.path)
    backend = DeployedBackend(scratch, deployment, wanted, history, faults)

    def work(grid: Any) -> Result:
        backend.grid = grid
        for _ in range(MOST_RESTARTS):
            try:
                return study(backend, arguments)
            except RunFailedError as error:  # as when a site restarts, and loses its masking keys
                if SITE_ABSENT not in str(error) or not backend.has_every_site():
                    raise
                log.warning("A site has restarted. The study goes on from what it has finished")
        return study(backend, arguments)

    facts = {"folder": "", "rounds": 0, "metric": None, "is_study": True}
    with history.recording(facts):
        return in_one_run(deployment, work, faults.connect_timeout, wanted)
