"""A study's sites on a running federation, all within one Flower run."""

import csv
import io
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from conf.errors import SITE_ABSENT, RunFailedError
from conf.overrides import Overrides
from conf.schema import Config, Faults
from server_app.loop import run_federation
from server_app.observers.observer import log_round
from server_app.run_loop import Stopper
from server_app.startup.agreements import Agreements
from server_app.startup.setup import Setup
from server_app.storage.run_folder import RunFolder
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.folder import Deployment
from undrift.deploy.server.history import RunHistory
from undrift.deploy.server.training import facts_of, for_deployment
from undrift.engines.running import PRUNED
from undrift.studies.backend import Backend, CutOffError, Only, Sites, Summary

TIMEOUTS = {"timeout", "connect_timeout", "rejoin_timeout"}


class DeployedBackend(Backend):
    is_local = False
    grid: DeploymentGrid
    """It is replaced when the server restarts."""

    def __init__(
        self,
        scratch: Path,
        deployment: Deployment,
        wanted: Collection[int],
        history: RunHistory,
        faults: Faults,
    ) -> None:
        super().__init__(scratch)
        self.deployment, self._history = deployment, history
        self._timeouts = faults.model_dump(include=TIMEOUTS)
        self._agreements: Agreements = {}
        self._examine: Callable[[Setup, str | None], None] | None = None
        self._clients = {deployment.name(client): client for client in sorted(wanted)}

    def adapted(self, overrides: Overrides) -> Overrides:
        return for_deployment(overrides)

    def command(self, study: str, *words: str) -> str:
        if len(self._clients) < len(self.deployment.clients()):
            csv.writer(names := io.StringIO(), lineterminator="").writerow(self._clients)
            words += ("--sites", names.getvalue())
        return super().command("deploy", study, str(self.deployment.path), *words)

    def folder(self, out: str | Path | None, label: str) -> Path:
        self._history.amend({"folder": str(path := super().folder(out, label))})
        return path

    def clients(self, config: Config) -> dict[str, int]:
        return self._clients

    def examined(
        self, config: Config, stopper: Stopper | None, ask: Callable[[Sites, int], None]
    ) -> Summary:
        """Train a trial, of which the sites keep nothing. Unless `stopper` ends it, `ask` gets
        the sites, which hold the final model, and the last round."""

        def examine(setup: Setup, reason: str | None) -> None:
            if reason != PRUNED:
                model = setup.strategy.coordinator.predictor()
                ask(self._sites_of(setup, model), max(1, setup.strategy.round))

        self._examine = examine
        try:
            return self.train(config, stopper=stopper)
        finally:
            self._examine = None

    def has_every_site(self) -> bool:
        return not self.grid.is_lost and {*self.grid.key_holders} <= {*self.grid.get_node_ids()}

    def _reach(self, config: Config, only: Only) -> tuple[Grid, Config]:
        faults = config.faults.model_copy(update=self._timeouts)
        return super()._reach(
            config.model_copy(update={"faults": faults, "engine": "flower"}), only
        )

    def _grid(self, config: Config, chosen: Mapping[str, int]) -> Grid:
        self.grid.show(chosen.values())
        self.grid.needs_everyone, self.grid.agreements = True, self._agreements
        return self.grid

    def _train(self, config: Config, only: Only, stopper: Stopper | None) -> Summary:
        grid, config = self._reach(config, only)
        if not self._examine:  # a trial's folder is soon gone
            self._history.amend(facts_of(config))
        resume = ["undrift", "deploy", "run", str(self.deployment.path)]
        try:
            return run_federation(grid, config, [log_round], None, stopper, resume, self._examine)
        except RunFailedError as error:
            has_begun = RunFolder(str(config.out)).holds_run()
            if self.grid.is_lost or SITE_ABSENT in str(error) or not has_begun:
                raise CutOffError(f"{error}. To go on, repeat the command") from None
            raise
