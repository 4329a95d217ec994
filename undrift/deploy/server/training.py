"""Train on a running federation, and go on from the checkpoint if its server restarts."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from subprocess import Popen
from typing import Any

from flwr.cli.build import build_fab_from_disk

from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides
from conf.schema import Config
from server_app.loop import run_federation
from server_app.nodes.discovery import wait_until
from server_app.observers.observer import log_round
from server_app.startup.resuming import config_for
from server_app.storage.run_folder import RunFolder, folder_for
from strategies.runtime.lookup import find_aggregator, find_strategy
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.flower.registry import stop_runs
from undrift.deploy.folder import Deployment
from undrift.engines import flower_tools
from undrift.engines.own_code import copy_own_files
from undrift.engines.submission import scratch_folder, submit, summarised

log = logging.getLogger("undrift")

REJOIN_SECONDS = 300.0
FIRST_WAIT_SECONDS = 20.0
"""For a server that was started a moment ago."""


def deployed_config(overrides: Overrides, is_patient: bool = True) -> Config:
    """Return the config with its folder, or raise what can be known without the sites."""
    is_new = not overrides.get("resume")
    defaults = {"faults.rejoin_timeout": REJOIN_SECONDS} if is_patient and is_new else {}
    config = config_for(defaults | overrides | {"engine": "flower"})
    for key in sorted(overrides.keys() & {"engine", "workers"}):
        log.warning("%s has no effect in a deployment", key)
    find_strategy(config)
    find_aggregator(config)
    if config.out and not config.resume:
        RunFolder(config.out).refuse_if_taken()
    return config.model_copy(update={"out": folder_for(config)})


def train(
    deployment: Deployment,
    port: int,
    config: Config,
    wanted: Collection[int] | None = None,
    needed: Sequence[Popen[bytes]] = (),
) -> dict[str, Any]:
    """`port` is the control port. With no `wanted` sites, all take part.

    The run fails as soon as one of the `needed` processes ends.
    """
    folder = RunFolder(str(config.out))
    if not deployment.clients():
        raise BadInputError(f"{deployment.path} has no sites; add one with `undrift deploy add`")
    _await_server(deployment, port, min(FIRST_WAIT_SECONDS, config.faults.connect_timeout))
    if deployment.is_open:
        return _on_first_release(deployment, port, config, wanted, needed)
    fab, count = bundle(deployment, config), len(wanted or deployment.clients())
    while True:
        if config.resume and deployment.is_guarded:
            wanted = folder.read().participants.clients
        grid = DeploymentGrid(deployment, port, fab, wanted, needed)
        try:
            with grid.running():
                return run_federation(grid, config, [log_round], count)
        except RunFailedError:
            if needed or not grid.is_lost:
                raise
        if grid.was_stopped():
            if folder.holds_run():
                folder.finish("interrupted")
            raise KeyboardInterrupt
        log.warning("The server has gone. The run goes on from its checkpoint when it is back")
        _await_server(deployment, port, config.faults.connect_timeout)
        if folder.holds_run():
            changes = {"resume": config.out, "clients": folder.read().config.clients}
            config = config.model_copy(update=changes)


def _await_server(deployment: Deployment, port: int, seconds: float) -> None:
    if not wait_until(lambda: flower_tools.is_listening(port), seconds, lambda: "the server"):
        raise RunFailedError(
            f"no server is running on this machine's port {port}; "
            f"start {deployment.server / 'start.sh'}"
        )


def bundle(deployment: Deployment, config: Config) -> bytes:
    """Return the app that a stock node fetches. It holds a user's code only if sites trust us."""
    with scratch_folder() as scratch:
        flower_tools.write_app(app := Path(scratch, "app"), {})
        if not deployment.is_guarded:
            copy_own_files(config, app)
        return build_fab_from_disk(app)


def _on_first_release(
    deployment: Deployment,
    port: int,
    config: Config,
    wanted: Collection[int] | None,
    needed: Sequence[Popen[bytes]],
) -> dict[str, Any]:
    """Its server is Flower's own, which starts the ServerApp itself."""
    if wanted:
        raise BadInputError("--sites needs the server that `undrift deploy upgrade` writes")
    config = config.model_copy(update={"clients": config.clients or len(deployment.clients())})
    with summarised(config) as folder, scratch_folder() as name:
        scratch = Path(name)
        flower_tools.write_connection(scratch / "flwr", deployment.connection(port))
        try:
            submit(config, scratch, flower_tools.flower_environment(scratch / "flwr"), needed)
        except KeyboardInterrupt:
            stop_runs(deployment, port)
            raise
    return folder.summary() or {}
