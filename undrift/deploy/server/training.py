"""Train on a running federation, and go on from the checkpoint if its server restarts."""

import logging
from collections.abc import Callable, Collection, Sequence
from subprocess import Popen
from typing import Any, TypeVar

from flwr.serverapp import Grid

from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides
from conf.schema import Config
from server_app.loop import run_federation
from server_app.nodes.discovery import wait_until
from server_app.observers.observer import log_round
from server_app.startup.resuming import config_for
from server_app.storage.run_folder import RunFolder, folder_for
from strategies.runtime.lookup import find_aggregator, find_strategy
from task.objectives.lookup import objective_kind
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.folder import Deployment
from undrift.engines.flower_tools import is_listening

log = logging.getLogger("undrift")

REJOIN_SECONDS = 300.0
FIRST_WAIT_SECONDS = 20.0
"""For a server that was started a moment ago."""

Result = TypeVar("Result")


class StoppedThroughFlower(KeyboardInterrupt):
    """`flwr stop` ended the run."""


def for_deployment(overrides: Overrides, is_patient: bool = True) -> Overrides:
    for key in sorted(overrides.keys() & {"engine", "workers"}):
        log.warning("%s has no effect in a deployment", key)
    is_new = not overrides.get("resume")
    defaults = {"faults.rejoin_timeout": REJOIN_SECONDS} if is_patient and is_new else {}
    return defaults | overrides | {"engine": "flower"}


def deployed_config(overrides: Overrides, is_patient: bool = True) -> Config:
    """Return the config with its folder, or raise what can be known without the sites."""
    config = config_for(for_deployment(overrides, is_patient))
    find_strategy(config)
    find_aggregator(config)
    if config.out and not config.resume:
        RunFolder(config.out).refuse_if_taken()
    return config.model_copy(update={"out": folder_for(config)})


def train(
    deployment: Deployment,
    config: Config,
    wanted: Collection[int] | None = None,
    needed: Sequence[Popen[bytes]] = (),
    command: Sequence[str] = ("run",),
) -> dict[str, Any]:
    """Run or resume `config`. `command` has the words after `deploy` that would resume it."""
    folder = RunFolder(str(config.out))
    if config.resume:
        wanted = folder.read().participants.clients
    count = len(wanted or deployment.clients())
    resume_with = ["undrift", "deploy", *command, str(deployment.path)]

    def work(grid: Grid) -> dict[str, Any]:
        now = config
        if folder.holds_run() and not config.resume:  # the server has restarted
            changes = {"resume": config.out, "clients": folder.read().config.clients}
            now = config.model_copy(update=changes)
        return run_federation(grid, now, [log_round], count, resume_with=resume_with)

    if not config.resume:
        folder.refuse_if_taken()
    try:
        return in_one_run(deployment, work, config.faults.connect_timeout, wanted, needed)
    except StoppedThroughFlower:
        if folder.holds_run():
            folder.finish("interrupted")
        raise


def facts_of(config: Config) -> dict[str, Any]:
    """Return what `deploy status` needs to know of a run."""
    metric = config.metric or objective_kind(config.task).headline
    return {"folder": config.out, "rounds": config.rounds, "metric": metric}


def in_one_run(
    deployment: Deployment,
    work: Callable[[Grid], Result],
    connect_timeout: float,
    wanted: Collection[int] | None = None,
    needed: Sequence[Popen[bytes]] = (),
) -> Result:
    """Call `work` within one Flower run, on the `wanted` sites or else on all.

    If the server restarts, `work` must let its `RunFailedError` pass. It is then called again on a
    new grid. The run fails as soon as one of the `needed` processes ends.
    """
    if not deployment.clients():
        raise BadInputError(f"{deployment.path} has no sites; add one with `undrift deploy add`")
    _await_server(deployment, min(FIRST_WAIT_SECONDS, connect_timeout))
    while True:
        grid = DeploymentGrid(deployment, wanted, needed)
        wanted = [holder.client for holder in grid.key_holders.values()]  # no later one joins
        try:
            with grid.running():
                return work(grid)
        except RunFailedError:
            if needed or not grid.is_lost:
                raise
        if grid.was_stopped():
            raise StoppedThroughFlower
        log.warning("The server has gone. The run goes on from its checkpoint when it is back")
        _await_server(deployment, connect_timeout)


def _await_server(deployment: Deployment, seconds: float) -> None:
    port = deployment.control_port
    if not wait_until(lambda: is_listening(port), seconds, lambda: "the server"):
        raise RunFailedError(
            f"no server is running on this machine's port {port}; "
            f"start {deployment.server / 'start.sh'}"
        )
