"""Run a config on the engine that it names."""

from typing import Any

from conf.schema import Config
from server_app.loop import run_federation
from server_app.observers.observer import log_round
from server_app.run_loop import Stopper
from server_app.startup.simulation import check_simulation
from server_app.storage.run_folder import RunFolder
from task.loading.data import loading_once
from undrift.engines.flower import run_on_flower
from undrift.engines.local import LocalGrid, simulated_nodes

PRUNED = "stopped early: pruned"
"""The reason that a stopper gives for a trial that is behind."""


@loading_once()
def run(config: Config, stopper: Stopper | None = None) -> dict[str, Any]:
    """Return the summary of a completed run, or raise why it did not complete.

    `engine=flower` does not consult `stopper`.
    """
    clients = check_simulation(config).clients
    if config.engine == "flower":
        return run_on_flower(config, clients)
    grid = LocalGrid(simulated_nodes(clients), config.workers, config.engine == "batched")
    return run_federation(grid, config, [log_round], stopper=stopper)


def run_or_resume(config: Config, stopper: Stopper | None = None) -> dict[str, Any]:
    """Go on with the run in `config.out` if there is one, which must have the same settings."""
    if (folder := RunFolder(str(config.out))).holds_run():
        changes = {"resume": config.out, "clients": folder.read().config.clients}
        config = config.model_copy(update=changes)
    return run(config, stopper)
