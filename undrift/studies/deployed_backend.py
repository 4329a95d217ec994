"""A study's sites on a running federation, all within one Flower run."""

from collections.abc import Collection, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from conf.overrides import Overrides
from conf.schema import Config
from server_app.loop import run_federation
from server_app.observers.observer import log_round
from server_app.run_loop import Stopper
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.folder import Deployment
from undrift.deploy.server.history import RunHistory
from undrift.deploy.server.training import facts_of, for_deployment
from undrift.studies.backend import Backend, Only, Summary


class DeployedBackend(Backend):
    is_local = False
    grid: DeploymentGrid
    """It is replaced when the server restarts."""

    def __init__(
        self, scratch: Path, deployment: Deployment, wanted: Collection[int], history: RunHistory
    ) -> None:
        super().__init__(scratch)
        self.deployment, self._history = deployment, history
        self._clients = {deployment.name(client): client for client in sorted(wanted)}

    def adapted(self, overrides: Overrides) -> Overrides:
        return for_deployment(overrides)

    def folder(self, out: str | Path | None, label: str) -> Path:
        self._history.amend({"folder": str(path := super().folder(out, label))})
        return path

    def clients(self, config: Config) -> dict[str, int]:
        return self._clients

    def _grid(self, config: Config, chosen: Mapping[str, int]) -> Grid:
        self.grid.show(chosen.values())
        return self.grid

    def _train(self, config: Config, only: Only, stopper: Stopper | None) -> Summary:
        grid, config = self._reach(config, only)
        self._history.amend(facts_of(config))
        return run_federation(grid, _with_every_site(config), [log_round], stopper=stopper)


def _with_every_site(config: Config) -> Config:
    """A round that went on without a site would silently change what the study compares."""
    faults = config.faults
    is_partial = config.fraction < 1 or faults.dropout or not faults.keep_stragglers
    if is_partial or config.personal.new_clients or faults.min_replies > 1:
        return config
    faults = faults.model_copy(update={"min_replies": config.clients})
    return config.model_copy(update={"faults": faults})
