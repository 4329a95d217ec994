"""The server half of every algorithm. Flower's types and the checking of replies end here."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, Scalar, parameters_to_ndarrays
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from conf import schema
from strategies.base.evaluation import Evaluating
from strategies.base.plan import Plan
from strategies.base.replies import DIRECTIONS, EVERYONE, Reply, Role, like
from strategies.parts.attacks import draw_attackers, forge
from strategies.parts.pooling import pool
from strategies.parts.server_opt import server_step
from strategies.parts.uplink import Uplink
from strategies.transport.masking import Masking, masking_range
from strategies.transport.wire import MalformedError, from_parameters, pack_config, to_parameters
from task.files import Arrays, State
from task.models.weights import Weights
from task.seeds import stream
from task.training.schedule import step_count
from task.vectors import drift, weighted_sum

Results = list[tuple[ClientProxy, FitRes]]


class Strategy(Evaluating):
    """Samples, instructs and checks clients. A client proxy's `cid` is its partition id."""

    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE}
    """The sections of a client's report. Buffers, loss and count are added for it."""

    needs_sgd: ClassVar[bool] = False
    """Whether its mathematics holds only for SGD's steps."""

    needs_everyone: ClassVar[bool] = False
    """Whether every client must take part in every round."""

    is_linear: ClassVar[bool] = False
    """Whether `aggregate` reads replies only through sums weighted by their shares.

    Then one pooled reply can stand for a cohort, as robust rules and privacy need.
    """

    weighs_equally: ClassVar[bool] = False
    """Whether shares count clients instead of examples."""

    refuses: ClassVar[Mapping[str, str]] = {}
    """Why it is unsound with an `aggregator`, `server_opt`, `codec` or `privacy.noise`."""

    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """The keys below `strategy.`, with their types and ranges."""

    def __init_subclass__(cls) -> None:
        nearest = next(vars(c) for c in cls.__mro__ if {"aggregate", "is_linear"} & vars(c).keys())
        if "is_linear" not in nearest:
            cls.is_linear = False  # a parent's promise says nothing of new code

    def __init__(self, plan: Plan, settings: Any) -> None:
        self.plan, self.settings = plan, settings
        self.weights = plan.initial
        self.accepted: list[Reply] = []
        self.rejected: dict[int, MalformedError] = {}
        self.notes: dict[str, Any] = {}
        """Figures that `aggregate` wants in the round's line of metrics.jsonl."""
        self.moments: Arrays = {}
        """The server optimiser's."""
        self.round = 0
        self._active = np.array(plan.active)
        self._total_weight = sum(map(self.weight_of, plan.active))
        self._attackers = draw_attackers(plan.config.attack, plan.seed, plan.active)
        self.forget()

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        """Raise `BadInputError` for settings that the algorithm cannot serve."""

    def initial_state(self) -> State:
        """Return the arrays and scalars that `self.state` starts with."""
        return {}

    def size(self, section: str) -> int:
        """Return how many values a section of this round's reports has."""
        return len(self.weights.trainable)

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        """Raise `MalformedError` for a report whose shapes are right and values impossible."""

    @abstractmethod
    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        """Return the step for the trainable weights, and update `self.state`."""

    def forget(self) -> None:
        """Start the memory of the server and of every client again, and keep the model."""
        self.state = self.initial_state()
        self.versions: dict[int, int] = {}
        """The last round in which each client's state was accepted."""

    def cohort(self, server_round: int) -> list[int]:
        if self.plan.privacy:
            return self.plan.privacy.cohort(server_round)
        random = stream(self.plan.seed, "cohort", server_round)
        return sorted(random.choice(self._active, self.plan.cohort_size, replace=False).tolist())

    def weight_of(self, client: int) -> int:
        return 1 if self.weighs_equally or self.plan.privacy else self.plan.rows[client]

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return to_parameters(self.weights.sections())

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.accepted, self.round = [], server_round  # frees replies before the next arrive
        config, present, instructions = self.plan.config, client_manager.all(), []
        shared = {"round": server_round, **pack_config(self.instructions(server_round))}
        if config.privacy.secure_aggregation:
            shared["masking_range"] = masking_range(config, self.weights)
            shared["masking_examples"] = self._most_examples
        for client in self.cohort(server_round):
            if str(client) not in present:
                continue
            own = shared | {"state": self.versions.get(client, 0)}
            if config.privacy.secure_aggregation:
                own["masking_weight"] = self.weight_of(client)
            if client in self._attackers and isinstance(config.attack, schema.LabelFlip):
                own["flip_labels"] = True
            sections = self.download(server_round, client)
            sent = parameters if sections is None else to_parameters(sections)
            instructions.append((present[str(client)], FitIns(sent, own)))
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: Results,
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        plan, self.round, self.notes = self.plan, server_round, {}
        with np.errstate(over="ignore", invalid="ignore"):  # the round loop reports divergence
            replies = self.accepted = self._accept(results)
            if len(replies) < plan.aggregator.fewest and not plan.privacy:
                return None, {}
            pooled = self._pooled(replies)
            step = server_step(plan.config.server_opt, self.moments, self.aggregate(pooled))
            trainable = (self.weights.trainable + step).astype(np.float32)
            _, buffers, counters = self.weights
            if buffers.size and self.client.shares_buffers:
                buffers = self.merge_buffers(pooled).astype(np.float32)
            if counters.size and self.client.shares_buffers:
                counters = np.max([reply["counters"] for reply in replies], axis=0)
            self.weights = Weights(trainable, buffers, counters)
            return to_parameters(self.weights.sections()), self._figures(replies) | self.notes

    def merge_buffers(self, replies: Sequence[Reply]) -> np.ndarray:
        return weighted_mean(replies, "buffers")

    def expected(self) -> Arrays:
        """Return what each section of a report must look like."""
        scalar = np.zeros(())
        sections = {
            name: scalar if role is Role.STATISTIC else like(self.size(name))
            for name, role in self.sends.items()
        }
        if self.plan.privacy:
            return sections
        if self.client.shares_buffers:
            sections |= {n: v for n, v in self.weights.sections().items() if n != "trainable"}
        return sections | {"loss": scalar, "examples": np.zeros((), np.int64)}

    @functools.cached_property
    def _most_examples(self) -> float:
        local, rows = self.plan.config.local, self.plan.rows
        batches = max(step_count(local, rows[c]) / self.weight_of(c) for c in self.plan.active)
        return batches * local.batch_size * local.accumulate

    def _accept(self, results: Results) -> list[Reply]:
        config, self.rejected = self.plan.config, {}
        by_client = dict(sorted({int(proxy.cid): res for proxy, res in results}.items()))
        sound = (self._unmask if config.privacy.secure_aggregation else self._read)(by_client)
        for client in sound:
            if by_client[client].metrics.get("saved"):
                self.versions[client] = self.round
            else:
                self.versions.pop(client, None)
        weights = {client: self.weight_of(client) for client in sound}
        total = sum(weights.values())
        replies = [
            Reply(c, sound[c], w / total, w / self._total_weight) for c, w in weights.items()
        ]
        if not isinstance(config.attack, schema.UpdateAttack):
            return replies
        present = self._attackers & sound.keys()
        attackers = {c: stream(config.seed, "attack", self.round, c) for c in present}
        names = [n for n, role in self.sends.items() if role in DIRECTIONS and self.size(n)]
        return forge(config.attack, attackers, replies, names)

    def _read(self, results: Mapping[int, FitRes]) -> dict[int, Mapping[str, np.ndarray]]:
        sound, expected = {}, self.expected()
        for client, result in results.items():
            try:
                if result.num_examples != (rows := self.plan.rows[client]):
                    raise MalformedError(f"claims {result.num_examples} examples, but holds {rows}")
                uplink = Uplink(self.plan.config, self.sends, self.round, client)
                sections = uplink.receive(from_parameters(result.parameters), expected)
                self.check(sections)
                sound[client] = sections
            except MalformedError as error:
                self.rejected[client] = error.with_traceback(None)
        return sound

    def _unmask(self, results: Mapping[int, FitRes]) -> dict[int, Mapping[str, np.ndarray]]:
        """SecAgg+ gives every result the cohort's mean, so sums by share come out as without it."""
        if not results:
            return {}
        config, mean = self.plan.config, next(iter(results.values())).parameters
        report = Masking(config, self.sends, self.weights, self._most_examples).restore(
            parameters_to_ndarrays(mean)[0],
            self.expected(),
            [self.weight_of(client) for client in results],
            masking_range(config, self.weights),
        )
        return dict.fromkeys(results, report)

    def _pooled(self, replies: list[Reply]) -> list[Reply]:
        plan = self.plan
        if plan.privacy:
            updates = [reply["update"] for reply in replies]
            mean = plan.privacy.release(updates, self.size("update"), self.round)
            return [Reply(EVERYONE, {"update": mean}, 1.0, plan.fraction)]
        if not plan.config.is_robust:
            return replies
        pooled, self.notes = pool(plan.aggregator, replies, self.sends)
        return [pooled]

    def _figures(self, replies: Sequence[Reply]) -> dict[str, Any]:
        if self.plan.privacy:
            return {"train_loss": None, "epsilon": self.plan.privacy.epsilon(self.round)}
        figures: dict[str, Any] = {
            "train_loss": mean_statistic(replies, "loss"),
            "examples": round(sum(float(reply["examples"]) for reply in replies)),
        }
        if self._attackers:
            figures["attackers"] = [r.client for r in replies if r.client in self._attackers]
        if "update" in self.sends and not self.plan.config.privacy.secure_aggregation:
            figures |= drift((r["update"] for r in replies), (r.cohort_share for r in replies))
        return figures


def weighted_mean(replies: Sequence[Reply], section: str) -> np.ndarray:
    """Return a section's mean by cohort share."""
    return weighted_sum((r[section] for r in replies), (r.cohort_share for r in replies))


def mean_statistic(replies: Sequence[Reply], section: str) -> float:
    return sum(reply.cohort_share * float(reply[section]) for reply in replies)
