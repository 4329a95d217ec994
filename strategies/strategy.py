"""The server half of every algorithm. Flower's types and the checking of replies end here."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import flwr.server.strategy
import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from conf import schema
from strategies.client import Client
from strategies.replies import SPLITS, Reply, Role, read_fit, read_tallies
from strategies.wire import MalformedError, from_parameters, pack, to_parameters
from task.files import State
from task.metrics import drift, weighted_sum
from task.scoring import Scoring, split_scores
from task.seeds import stream
from task.weights import Weights


@dataclass(frozen=True)
class Plan:
    """What a strategy knows of its run."""

    seed: int
    fraction: float
    rows: Mapping[int, int]
    """Training examples by client id, in id order."""
    scoring: Scoring
    initial: Weights
    score: Callable[[Weights], dict[str, Any]] | None = None
    """Scores weights on the server's data. Without it the clients evaluate."""

    @property
    def cohort_size(self) -> int:
        return max(1, round(self.fraction * sum(rows > 0 for rows in self.rows.values())))


class Strategy(flwr.server.strategy.Strategy):
    """Samples, instructs and checks clients. A client proxy's `cid` is its partition id."""

    client: ClassVar[type[Client]]
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE}
    """The sections of a client's report. Buffers, loss and count are added for it."""

    needs_sgd: ClassVar[bool] = False
    """Whether its mathematics holds only for SGD's steps."""

    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """The keys below `strategy.`, with their types and ranges."""

    def __init__(self, plan: Plan, settings: Any) -> None:
        self.plan, self.settings = plan, settings
        self.weights = plan.initial
        self.accepted: list[Reply] = []
        self.rejected: dict[int, MalformedError] = {}
        self._active = np.array([client for client, rows in plan.rows.items() if rows])
        self._all_rows = sum(plan.rows.values())
        self.forget()

    def initial_state(self) -> State:
        """Return the arrays and scalars that `self.state` starts with."""
        return {}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        """Return the algorithm's part of the fit config."""
        return {}

    @abstractmethod
    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        """Return the step for the trainable weights, and update `self.state`."""

    def forget(self) -> None:
        """Start the memory of the server and of every client again, and keep the model."""
        self.state = self.initial_state()
        self.versions: dict[int, int] = {}
        """The last round in which each client's state was accepted."""

    def cohort(self, server_round: int) -> list[int]:
        random = stream(self.plan.seed, "cohort", server_round)
        return sorted(random.choice(self._active, self.plan.cohort_size, replace=False).tolist())

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return to_parameters(self.weights.sections())

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.accepted = []  # frees the last round's replies before the next arrive
        config: dict[str, Scalar] = {"round": server_round}
        for key, value in self.instructions(server_round).items():
            config[key] = pack({key: value}).tobytes() if isinstance(value, np.ndarray) else value
        present = client_manager.all()
        return [
            (present[str(c)], FitIns(parameters, config | {"state": self.versions.get(c, 0)}))
            for c in self.cohort(server_round)
            if str(c) in present
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        replies = self.accepted = self._accept(server_round, results)
        if not replies:
            return None, {}
        shares = [reply.cohort_share for reply in replies]
        _, buffers, counters = self.weights
        if buffers.size:
            buffers = weighted_sum([r["buffers"] for r in replies], shares).astype(np.float32)
        if counters.size:
            counters = np.max([reply["counters"] for reply in replies], axis=0)
        with np.errstate(over="ignore", invalid="ignore"):  # the round loop reports divergence
            trainable = (self.weights.trainable + self.aggregate(replies)).astype(np.float32)
        self.weights = Weights(trainable, buffers, counters)

        metrics: dict[str, Scalar] = {
            "train_loss": sum(reply.cohort_share * float(reply["loss"]) for reply in replies),
            "examples": sum(int(reply["examples"]) for reply in replies),
        }
        if "update" in self.sends:
            metrics |= drift([reply["update"] for reply in replies], shares)
        return to_parameters(self.weights.sections()), metrics

    def _accept(self, server_round: int, results: list[tuple[ClientProxy, FitRes]]) -> list[Reply]:
        rows, sound = self.plan.rows, {}
        self.rejected = {}
        for client, result in sorted({int(proxy.cid): res for proxy, res in results}.items()):
            try:
                sound[client] = read_fit(result, self.sends, self.weights, rows[client])
            except MalformedError as error:
                self.rejected[client] = error.with_traceback(None)
                continue
            if result.metrics.get("saved"):
                self.versions[client] = server_round
            else:
                self.versions.pop(client, None)
        total = sum(rows[client] for client in sound)
        return [
            Reply(client, sections, rows[client] / total, rows[client] / self._all_rows)
            for client, sections in sound.items()
        ]

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        if self.plan.score is None:
            return None
        scores = self.plan.score(Weights.from_sections(from_parameters(parameters)))
        return scores.get("test_loss", 0.0), dict(scores)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        proxies = [] if self.plan.score else client_manager.all().values()
        return [
            (proxy, EvaluateIns(parameters, {"state": self.versions.get(int(proxy.cid), 0)}))
            for proxy in proxies
        ]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        scoring, self.rejected = self.plan.scoring, {}
        pooled = {split: scoring.empty() for split in SPLITS}
        for client, result in sorted({int(proxy.cid): res for proxy, res in results}.items()):
            try:
                for split, tally in read_tallies(result, scoring).items():
                    pooled[split] = {name: pooled[split][name] + tally[name] for name in tally}
            except MalformedError as error:
                self.rejected[client] = error
        scores = split_scores(scoring, pooled)
        return scores.get("test_loss"), scores
