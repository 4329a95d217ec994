"""A study's sites on this machine: `task.sites`, or the clients of a partitioned data set."""

from collections.abc import Mapping

import numpy as np
from flwr.serverapp import Grid

from conf.schema import Config, Natural
from server_app.loop import run_federation
from server_app.observers.observer import log_round
from server_app.run_loop import Stopper
from server_app.startup.simulation import check_data
from task.data.overview import show_notes
from task.loading.pooling import load_all
from task.loading.shares import Shares
from task.loading.sites import site_paths
from undrift.engines import running
from undrift.engines.local import LocalGrid
from undrift.studies.backend import Backend, Only, Summary


class LocalBackend(Backend):
    is_local = True

    def clients(self, config: Config) -> dict[str, int]:
        if config.site_files:
            return {name: n for n, name in enumerate(site_paths(config.site_files))}
        shares = _shares(config)
        names = shares.client_names() or [*map(str, range(shares.clients))]
        return {names[n]: n for n in np.flatnonzero(shares.train.sizes).tolist()}

    def _grid(self, config: Config, chosen: Mapping[str, int]) -> Grid:
        total = len(self.clients(config)) if config.site_files else _shares(config).clients
        if not config.site_files:
            show_notes(load_all(config.data).raw.notes)
        nodes = [{"partition-id": n, "name": name, "site-of": total} for name, n in chosen.items()]
        return LocalGrid(nodes, config.workers, config.engine == "batched")

    def _train(self, config: Config, only: Only, stopper: Stopper | None) -> Summary:
        if only is None:
            return running.run(config, stopper)
        return run_federation(*self._reach(config, only), [log_round], stopper=stopper)


def _shares(config: Config) -> Shares:
    """A site of the data counts even if all its rows would be held out."""
    is_natural = isinstance(config.partition, Natural)
    config = config.model_copy(update={"holdout": not is_natural})
    return Shares(load_all(config.data), config.partition, check_data(config).clients, config.seed)
