"""A round's training and its evaluation, under secure aggregation."""

import logging
from typing import Any

from flwr.common import Parameters
from flwr.server.client_manager import SimpleClientManager

from conf.errors import RunFailedError
from server_app.nodes.federation import Absences, Federation
from server_app.nodes.query_runner import QueryRunner
from server_app.nodes.secure_exchange import Instructions, SecureExchange
from server_app.nodes.simulated_faults import SimulatedFaults
from strategies.base.strategy import Strategy
from strategies.privacy.masking import FEWEST_MASKED
from strategies.queries.answers import as_result
from strategies.transport import keys

log = logging.getLogger("undrift")


def train_masked(
    strategy: Strategy,
    federation: Federation,
    instructions: Instructions,
    trouble: SimulatedFaults,
    needed: int,
) -> SecureExchange:
    coordinator, server_round = strategy.coordinator, strategy.round
    values = coordinator.chain.describe(coordinator.expected())[keys.MASKED].size
    masked = SecureExchange(federation, values, needed, trouble.stages)
    masked.run(server_round, instructions)
    if not masked.results:
        away = {*strategy.cohort(server_round)} - {int(proxy.cid) for proxy, _ in instructions}
        absences = dict.fromkeys(away, "not connected") | masked.absences | trouble.lost
        raise RunFailedError(
            f"round {server_round}: too few clients stayed for secure aggregation, which needs "
            f"{max(needed, FEWEST_MASKED)} and a majority ({federation.causes(absences)})"
        )
    return masked


def evaluate_masked(
    strategy: Strategy,
    federation: Federation,
    server_round: int,
    parameters: Parameters,
    absences: Absences,
) -> dict[str, Any]:
    """Score all sites or none: a sum without one, taken from a sum with it, would be its own."""
    evaluation, asking = strategy.coordinator.evaluation, QueryRunner(federation, is_masked=True)
    asked, present = evaluation.evaluators(server_round), federation.all()
    scores: dict[str, Any] = {}
    if evaluation.is_closing or not absences:  # the last query also makes the sites' predictors
        group = SimpleClientManager()
        group.clients = {name: present[name] for name in map(str, asked) if name in present}
        orders = strategy.configure_evaluate(server_round, parameters, group)
        shapes, objective = evaluation.shapes(), strategy.plan.objective
        for total in asking.masked(orders, shapes, len(asked), objective).by_client.values():
            results = [(orders[0][0], as_result(total))]
            scores = dict(strategy.aggregate_evaluate(server_round, results, [])[1])
    if not scores:
        log.warning(
            "Round %d has no scores, since masked scores need a sound answer from every site (%s)",
            server_round,
            federation.causes(absences | asking.absences) or "their sum is impossible",
        )
    evaluated = sorted({*strategy.plan.rows, *asked}) if scores else []
    return scores | {"evaluated": evaluated, "eval_bytes": sum(asking.traffic.values())}
