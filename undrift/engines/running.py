"""Run a config on the engine that it names."""

from typing import Any

import numpy as np

from conf.errors import BadInputError
from conf.schema import MAX_CLIENTS, Config, Natural
from server_app.loop import Stopper, run_federation
from server_app.observers.observer import log_round
from server_app.startup.setup import check_simulation
from server_app.storage.run_folder import RunFolder
from task.data.loading import Data, loading_once
from undrift.engines.flower import run_on_flower
from undrift.engines.local import LocalGrid, simulated_nodes

DEFAULT_CLIENTS = 10


def client_count(config: Config, data: Data) -> int:
    if config.clients or (not config.site_column and not isinstance(config.partition, Natural)):
        return config.clients or DEFAULT_CLIENTS
    sites = DEFAULT_CLIENTS if data.train.sites is None else len(np.unique(data.train.sites))
    if sites > MAX_CLIENTS:
        raise BadInputError(f"there are {sites:,} sites, and the limit is {MAX_CLIENTS:,} clients")
    return sites


@loading_once()
def run(config: Config, stopper: Stopper | None = None) -> dict[str, Any]:
    """Return the summary of a completed run, or raise why it did not complete.

    Only the local engine consults `stopper`.
    """
    clients = client_count(config, check_simulation(config))
    if config.engine == "flower":
        return run_on_flower(config, clients)
    grid = LocalGrid(simulated_nodes(clients), config.workers)
    return run_federation(grid, config, [log_round], stopper=stopper)


def run_or_resume(config: Config, stopper: Stopper | None = None) -> dict[str, Any]:
    """Go on with the run in `config.out` if there is one, which must have the same settings."""
    if (folder := RunFolder(str(config.out))).holds_run():
        changes = {"resume": config.out, "clients": folder.read().config.clients}
        config = config.model_copy(update=changes)
    return run(config, stopper)
