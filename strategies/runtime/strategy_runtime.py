"""The Flower Strategy behind every algorithm. A client proxy's `cid` is its partition id."""

from typing import ClassVar

import flwr.server.strategy
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from strategies.base.client import Client
from strategies.runtime.coordinator import Coordinator
from task.models.weights import Weights


class StrategyRuntime(flwr.server.strategy.Strategy):
    client: ClassVar[type[Client]]
    coordinator: Coordinator
    weights: Weights

    @property
    def versions(self) -> dict[int, int]:
        """The last round in which each client's state was accepted."""
        return self.coordinator.versions

    @classmethod
    def asks(cls, *moments: str) -> bool:
        """Whether it queries its clients at any of these moments, or at all."""
        hooks = [f"{moment}_rounds" for moment in moments or ("before", "between", "after")]
        return any(sum(hook in vars(base) for base in cls.__mro__) > 1 for hook in hooks)

    @classmethod
    def handles_messages(cls) -> bool:
        """Whether either half overrides a method of Flower's that a round's messages go through."""
        return (cls.configure_fit, cls.aggregate_fit, cls.client.fit, cls.client.to_client) != (
            StrategyRuntime.configure_fit,
            StrategyRuntime.aggregate_fit,
            Client.fit,
            Client.to_client,
        )

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self.coordinator.packed(self.weights.sections())

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        return self.coordinator.instruct(server_round, parameters, client_manager.all())

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        figures = self.coordinator.aggregate(server_round, {int(p.cid): res for p, res in results})
        if figures is None:
            return None, {}
        return self.coordinator.packed(self.weights.sections()), figures

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        scores = self.coordinator.evaluation.on_server()
        return None if scores is None else (scores.get("test_loss", 0.0), scores)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        evaluation, proxies = self.coordinator.evaluation, client_manager.all().values()
        return [(p, evaluation.query(server_round, int(p.cid), parameters)) for p in proxies]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        scores = self.coordinator.evaluation.scores((int(p.cid), res) for p, res in results)
        return scores.get("test_loss"), scores
