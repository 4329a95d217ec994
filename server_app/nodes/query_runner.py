"""Carry a query to the clients, masked or not, and add up their answers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flwr.common import EvaluateIns, EvaluateRes, FitIns, parameters_to_ndarrays

from conf.errors import RunFailedError
from server_app.nodes.federation import Absences, Federation
from server_app.nodes.secure_exchange import SecureExchange
from strategies.base.replies import EVERYONE
from strategies.base.strategy import Strategy
from strategies.privacy.masking import FEWEST_MASKED
from strategies.queries import answers as queries
from strategies.runtime.coordinator import Coordinator
from strategies.runtime.masked_scores import packing_for
from strategies.transport import fixed_point, keys
from strategies.transport.flower import ClientProxy
from strategies.transport.wire import pack_config, payload_bytes
from task.files import Arrays
from task.objectives.base import Objective

log = logging.getLogger("undrift")

Instructions = Sequence[tuple[ClientProxy, EvaluateIns]]


class QueryRunner:
    """Counts the traffic of its queries, and who left one unanswered."""

    def __init__(self, federation: Federation, is_masked: bool) -> None:
        self._federation, self._is_masked = federation, is_masked
        self.traffic = {"bytes_up": 0, "bytes_down": 0}
        self.absences: Absences = {}

    def from_everyone(
        self, query: EvaluateIns, shapes: queries.Shapes, what: str
    ) -> queries.Answers:
        federation = self._federation
        federation.regroup()
        asked = dict.fromkeys(federation.everyone, query)
        answers = self.answers(asked, shapes, len(asked))
        for client, why in self.absences.items():
            raise RunFailedError(f"{federation.who(client)} sent no {what}: {why}")
        if not answers.by_client:
            raise RunFailedError(f"too few sites stayed to unmask the sum of their {what}")
        return answers

    def answers(
        self, asked: Mapping[int, EvaluateIns], shapes: queries.Shapes, fewest: int
    ) -> queries.Answers:
        """A masked sum of under `fewest` answers is never unmasked."""
        present = self._federation.all()
        self.absences |= {client: "not connected" for client in asked if str(client) not in present}
        instructions = [(present[str(c)], ins) for c, ins in asked.items() if str(c) in present]
        if self._is_masked:
            return (
                self.masked(instructions, shapes, fewest)
                if len(instructions) >= fewest
                else queries.Answers()
            )
        results = self.results(instructions)
        answers = queries.read_answers(((int(proxy.cid), res) for proxy, res in results), shapes)
        self.absences |= {client: str(error) for client, error in answers.rejected.items()}
        return answers

    def results(self, instructions: Instructions) -> list[tuple[ClientProxy, EvaluateRes]]:
        results, absences = self._federation.evaluate(instructions)
        self.absences |= absences
        self.traffic["bytes_down"] += sum(payload_bytes(ins) for _, ins in instructions)
        self.traffic["bytes_up"] += sum(payload_bytes(res) for _, res in results)
        return results

    def masked(
        self,
        instructions: Instructions,
        shapes: queries.Shapes,
        fewest: int,
        objective: Objective | None = None,
    ) -> queries.Answers:
        if not instructions:
            return queries.Answers()
        base = fixed_point.limb_range(len(instructions))
        orders = {keys.MASKING_WEIGHT: 1, keys.MASKING_RANGE: base}
        packing = packing_for(instructions[0][1].config[keys.QUERY], base, objective)
        exchange = SecureExchange(self._federation, sum(packing.sizes(shapes).values()), fewest)
        exchange.run(
            1, [(p, FitIns(ins.parameters, ins.config | orders)) for p, ins in instructions]
        )
        self.absences |= exchange.absences
        self.traffic["bytes_down"] += exchange.bytes_down
        self.traffic["bytes_up"] += exchange.bytes_up
        if not exchange.results:
            return queries.Answers()
        [mean] = parameters_to_ndarrays(exchange.results[0][1].parameters)
        return queries.Answers({EVERYONE: packing.arrays(mean * len(exchange.results), shapes)})


def ask_for(
    strategy: Strategy,
    federation: Federation,
    asking: QueryRunner,
    question: str,
    wanted: Mapping[str, int | tuple[int, ...]],
    arguments: Mapping[str, Any],
) -> Arrays:
    """Put a strategy's question, about its present weights, to every client that trains."""
    plan, coordinator = strategy.plan, Coordinator.of(strategy)
    shapes = {n: tuple(s) if isinstance(s, Sequence) else (int(s),) for n, s in wanted.items()}
    parameters = strategy.initialize_parameters(federation)
    shared = {keys.QUERY: question, **pack_config(arguments)}
    total, answered, asking.absences = queries.Answers().total(shapes), 0, {}
    needed = len(plan.active) if strategy.needs_everyone else plan.config.faults.min_replies
    is_whole = plan.config.privacy.secure_aggregation
    for batch in in_batches(plan.active, strategy, federation, is_whole):
        asked = {
            c: EvaluateIns(parameters, shared | coordinator.address(strategy.round, c))
            for c in batch
        }
        answers = asking.answers(asked, shapes, needed)
        total = {name: total[name] + sums for name, sums in answers.total(shapes).items()}
        answered += (
            len(batch) - len(asking.absences.keys() & set(batch)) if answers.by_client else 0
        )
    causes = federation.causes(asking.absences)
    if is_whole and not answered:
        needed = max(needed, FEWEST_MASKED)
    if answered < needed:
        raise RunFailedError(
            f"the query '{question}' had {answered} usable answers, and needs {needed} ({causes})"
        )
    if causes:
        log.warning("The sums of the query '%s' leave out %s", question, causes)
    return total


def in_batches(
    clients: Sequence[int], strategy: Strategy, federation: Federation, is_whole: bool = False
) -> Iterator[Sequence[int]]:
    """Ask simulated clients a cohort at a time, since each message may hold a model."""
    plan, size = strategy.plan, len(clients)
    if federation.is_simulated and not is_whole:
        size = max(plan.cohort_size, plan.config.workers)
    return (clients[start : start + size] for start in range(0, len(clients), size or 1))
