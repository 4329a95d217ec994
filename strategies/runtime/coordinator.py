"""The server's work around an algorithm: instruct a cohort, check its replies, run the parts."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager

from conf.errors import RunFailedError
from conf.schema import Ridge
from strategies.base.coordination import Coordination
from strategies.base.replies import Reply, Role, Sections, like, with_plain_names
from strategies.base.strategy import Strategy
from strategies.parts.assembly import assemble
from strategies.parts.chain import Round
from strategies.parts.refit import Refit
from strategies.parts.round_metrics import RECORD_KEYS
from strategies.parts.sharing import groups_of
from strategies.privacy.accounts import Accounts
from strategies.privacy.terms import has_noised_scores
from strategies.queries.base import Ask
from strategies.runtime.evaluation import Evaluation
from strategies.runtime.overrides import asks
from strategies.transport import keys
from strategies.transport.flower import ClientProxy
from strategies.transport.wire import (
    MalformedError,
    check_finite,
    from_parameters,
    pack_config,
    to_parameters,
)
from task.files import Arrays, as_json
from task.models.weights import Weights
from task.objectives.scoring import score_names
from task.predictor import Predictor
from task.vectors import adding_on


def coordinated(strategy: Strategy) -> Strategy:
    """Return a new strategy ready to run."""
    strategy.coordinator = Coordinator(strategy)
    return strategy


class Coordinator(Coordination):
    def __init__(self, strategy: Strategy) -> None:
        self._strategy, plan = strategy, strategy.plan
        config, is_equal = plan.config, strategy.weighs_equally or plan.privacy
        self.groups = groups_of(
            strategy.parameter_groups, config.local.own_buffers, plan.trainer.layout
        )
        self._weights = {client: 1 if is_equal else plan.rows[client] for client in plan.active}
        self._total_weight = sum(self._weights.values())
        self.chain = assemble(
            config,
            strategy.sends,
            self.groups,
            plan.initial,
            rows=plan.rows,
            weights=self._weights,
            aggregator=plan.aggregator,
            mechanism=plan.privacy,
            update_size=lambda: strategy.size("update"),
        )
        self.evaluation = Evaluation(strategy, self)
        self.versions, self.state, self.accepted, self.final = {}, {}, [], None
        self.began: dict[int, int] = {}
        """The round in which each replier started, where rounds are asynchronous."""
        self.rejected: dict[int, MalformedError] = {}
        self.refit = Refit(strategy, config.refit) if isinstance(config.refit, Ridge) else None
        self.accounts: Accounts | None = None
        if config.egress.has_ledger:
            has_scores = has_noised_scores(config.privacy, plan.objective, plan.has_real_sites)
            self.accounts = Accounts(
                config.privacy, config.local, plan.rows, has_scores, lambda: self.state
            )

    @classmethod
    def of(cls, strategy: Strategy) -> Self:
        assert isinstance(strategy.coordinator, cls)
        return strategy.coordinator

    def predictor(self) -> Predictor:
        return self.final or self._strategy.predictor()

    def askers(self, moment: Literal["before", "between", "after"]) -> list[Callable[[Ask], None]]:
        """Return what queries the clients before, between or after the rounds."""
        strategy, refit = self._strategy, self.refit
        own = [getattr(strategy, f"{moment}_rounds")] if asks(type(strategy), moment) else []
        if not refit or moment == "between" or not refit.is_due(moment):
            return own
        return [refit.before, *own] if moment == "before" else [*own, refit.after]

    def next_epsilon(self) -> float:
        """Return the run's epsilon as it would be after another round."""
        if mechanism := self._strategy.plan.privacy:
            return mechanism.epsilon(self._strategy.round + 1)
        return self.accounts.epsilon(is_ahead=True) if self.accounts else math.inf

    def overspending(self) -> str | None:
        """Return the setting whose privacy budget another round would pass, if there is one."""
        budget = self._strategy.plan.config.privacy.budget
        return budget[0] if budget and self.next_epsilon() > budget[1] else None

    def forget(self) -> None:
        """Start the memory of the algorithm and of every client again, and keep the model."""
        self._strategy.state, self.versions = self._strategy.initial_state(), {}

    def packed(self, sections: Arrays) -> Parameters:
        if self.groups.kept:
            fields = sections.keys() & Weights._fields
            sections = sections | {f: self.groups.unkept.take(sections[f], f) for f in fields}
        return to_parameters(sections)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self.packed(self._strategy.weights.sections())

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        strategy, present, orders = self._strategy, client_manager.all(), []
        self.accepted, strategy.round = [], server_round  # frees replies before the next arrive
        shared = {"round": server_round, **pack_config(strategy.instructions(server_round))}
        round_ = self._round()
        for client in (
            map(int, present) if strategy.buffer_size() else strategy.cohort(server_round)
        ):
            if str(client) in present:
                config = shared | self.address(server_round, client)
                config |= self.chain.instruct(round_, client)
                sections = strategy.download(server_round, client)
                sent = parameters if sections is None else self.packed(sections)
                orders.append((present[str(client)], FitIns(sent, config)))
        if self.accounts:
            self.accounts.ask(int(proxy.cid) for proxy, _ in orders)
        return orders

    def address(self, server_round: int, client: int) -> dict[str, int]:
        return {keys.ROUND: max(1, server_round), keys.VERSION: self.versions.get(client, 0)}

    def expected(self) -> Arrays:
        """Return what each section of a report must look like, before the parts encode it."""
        strategy, scalar = self._strategy, np.zeros(())
        sections = {
            name: scalar if role is Role.STATISTIC else like(strategy.size(name))
            for name, role in strategy.sends.items()
        }
        if strategy.client.shares_buffers:
            sections |= {n: v for n, v in strategy.weights.sections().items() if n != "trainable"}
        return sections | {keys.LOSS: scalar, keys.EXAMPLES: np.zeros((), np.int64)}

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: object
    ) -> tuple[Parameters | None, dict[str, Any]]:
        """Take the round's step and return its metrics, unless too few replies are sound."""
        strategy, plan = self._strategy, self._strategy.plan
        by_client = {int(proxy.cid): result for proxy, result in results}
        strategy.round, strategy.notes = server_round, {}
        round_ = self._round(sorted(by_client))
        if self.accounts:
            for client, result in by_client.items():
                self.accounts.hear(client, result.metrics.get(keys.STEPS))
            round_.metrics["epsilon"] = self.accounts.epsilon()
        device = plan.trainer.device if plan.config.engine == "batched" else None
        # The round loop reports divergence.
        with np.errstate(over="ignore", invalid="ignore"), adding_on(device):
            self.accepted = self._accept(by_client, round_)
            if len(self.accepted) < plan.aggregator.fewest and not plan.privacy:
                return None, {}
            replies = [
                replace(reply, sections=with_plain_names(reply.sections))
                for reply in self.chain.combine(self.accepted, round_)
            ]
            self._move(
                self.chain.step(self._checked(strategy.aggregate(replies)), self.state), replies
            )
        return self.packed(strategy.weights.sections()), round_.metrics | self.notes()

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        scores = self.evaluation.on_server()
        return None if scores is None else (scores.get("test_loss", 0.0), scores)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        proxies = client_manager.all().values()
        return [(p, self.evaluation.query(server_round, int(p.cid), parameters)) for p in proxies]

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: object
    ) -> tuple[float | None, dict[str, Scalar]]:
        scores = self.evaluation.scores((int(p.cid), result) for p, result in results)
        return scores.get("test_loss"), scores

    def is_sound(self, client: int, began: int, result: FitRes) -> bool:
        """Whether `aggregate_fit` will accept this reply to the instructions of round `began`."""
        try:
            self._read(
                replace(result), self.expected(), replace(self._round(), number=began), client
            )
        except MalformedError:
            return False
        return True

    def notes(self) -> dict[str, Any]:
        """Return the algorithm's notes, under names that the runtime's own do not have."""
        return {
            f"strategy_{key}" if key in self._taken else key: value
            for key, value in as_json(self._strategy.notes).items()
        }

    @functools.cached_property
    def _taken(self) -> set[str]:
        names = [*score_names(self._strategy.plan.objective), "recall", "worst_tenth", "by_client"]
        kinds = (
            "val",
            "test",
            "unseen",
            "personal",
            "val_personal",
            "new_client",
            "val_new_client",
        )
        return {*RECORD_KEYS, *(f"{kind}_{name}" for kind in kinds for name in names)}

    def _round(self, repliers: Sequence[int] = ()) -> Round:
        strategy = self._strategy
        return Round(strategy.round, self.groups.shared.of(strategy.weights), repliers=repliers)

    def _checked(self, step: Any) -> np.ndarray:
        size, step = len(self._strategy.weights.trainable), np.asarray(step)
        if step.dtype.kind not in "iuf" or step.shape not in ((), (1,), (size,)):
            raise RunFailedError(
                f"aggregate() must return a step of {size:,} numbers, "
                f"not {step.dtype}{list(step.shape)}"
            )
        return step

    def _move(self, step: np.ndarray, replies: Sequence[Reply]) -> None:
        strategy = self._strategy
        trainable, buffers, counters = strategy.weights
        if buffers.size and strategy.client.shares_buffers:
            buffers = strategy.merge_buffers(replies).astype(np.float32)
        if counters.size and strategy.client.shares_buffers:
            counters = np.max([reply["counters"] for reply in replies], axis=0)
        strategy.weights = Weights((trainable + step).astype(np.float32), buffers, counters)

    def _accept(self, results: Mapping[int, FitRes], round_: Round) -> list[Reply]:
        sound, expected, self.rejected = {}, self.expected(), {}
        for client in round_.repliers:
            # Given the same round, masking unpacks the cohort's mean only once.
            own = replace(round_, number=self.began[client]) if client in self.began else round_
            try:
                sound[client] = self._read(results[client], expected, own, client)
            except MalformedError as error:
                self.rejected[client] = error.with_traceback(None)
                continue
            if results[client].metrics.get("saved"):
                self.versions[client] = own.number
            else:
                self.versions.pop(client, None)
        total = sum(self._weights[client] for client in sound)
        return [
            Reply(
                c,
                sections,
                self._weights[c] / total,
                self._weights[c] / self._total_weight,
                round_.number - self.began.get(c, round_.number),
            )
            for c, sections in sound.items()
        ]

    def _read(self, result: FitRes, expected: Arrays, round_: Round, client: int) -> Sections:
        strategy = self._strategy
        if strategy.plan.config.egress.is_masked:
            mean = {keys.MASKED: parameters_to_ndarrays(result.parameters)[0]}
            return self.chain.decode(mean, expected, round_, client)
        rows = strategy.plan.rows[client]
        # Under noise the count weighs nothing, and a row with a label of its own is left out.
        if result.num_examples != rows and not strategy.plan.privacy:
            raise MalformedError(f"claims {result.num_examples} examples, but holds {rows}")
        sent = from_parameters(result.parameters)
        result.parameters = Parameters([], "")  # unpacking copies, and a cohort may be large
        sections = self.chain.decode(sent, expected, round_, client)
        check_finite(sections)
        if sections.get(keys.EXAMPLES, 1) < 1:
            raise MalformedError(f"claims to have trained on {sections[keys.EXAMPLES]} examples")
        strategy.check(with_plain_names(sections))
        return sections
