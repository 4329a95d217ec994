"""Run a config on the engine that it names."""

from typing import Any

from conf.schema import Config
from server_app.loop import run_federation
from server_app.observers import log_round
from server_app.setup import check_simulation
from undrift.flower_engine import run_on_flower
from undrift.local_engine import LocalGrid, simulated_nodes

DEFAULT_CLIENTS = 10


def run(config: Config) -> dict[str, Any]:
    """Return the summary of a completed run, or raise why it did not complete."""
    check_simulation(config)
    clients = config.clients or DEFAULT_CLIENTS
    if config.engine == "flower":
        return run_on_flower(config, clients)
    return run_federation(LocalGrid(simulated_nodes(clients), config.workers), config, [log_round])
