"""The queries of a run: those of its strategy, and those for scores."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from flwr.common import Parameters
from flwr.server import SimpleClientManager

from server_app.nodes.federation import Absences, Federation
from server_app.nodes.query_runner import QueryRunner, ask_for, in_batches
from server_app.recovery import surviving_lost_state
from strategies.base.strategy import Strategy
from strategies.queries.answers import Ask, as_result
from strategies.runtime.coordinator import Coordinator
from task.files import Arrays

log = logging.getLogger("undrift")


def asking_for(strategy: Strategy, federation: Federation) -> tuple[Ask, QueryRunner]:
    """Return the `ask` of the strategy's hooks, and what counts its traffic."""
    asking = QueryRunner(federation, strategy.plan.config.privacy.secure_aggregation)

    def ask(question: str, shapes: Mapping[str, Any], /, **arguments: Any) -> Arrays:
        def attempt() -> dict[str, Any]:
            return {"sums": ask_for(strategy, federation, asking, question, shapes, arguments)}

        return surviving_lost_state(strategy, strategy.round, attempt)["sums"]

    return ask, asking


def evaluate(
    strategy: Strategy, federation: Federation, server_round: int, is_closing: bool
) -> dict[str, Any]:
    Coordinator.of(strategy).evaluation.is_closing = is_closing
    attempt = functools.partial(_evaluate, strategy, federation, server_round)
    return surviving_lost_state(strategy, server_round, attempt)


def _evaluate(strategy: Strategy, federation: Federation, server_round: int) -> dict[str, Any]:
    evaluation, parameters = (
        Coordinator.of(strategy).evaluation,
        strategy.initialize_parameters(federation),
    )
    _, central = strategy.evaluate(server_round, parameters) or (0, {})
    asked, asking, results = evaluation.evaluators(server_round), QueryRunner(federation, False), []
    absences = {client: "not connected" for client in asked if str(client) not in federation.all()}
    if evaluation.is_masked and asked:
        return evaluate_masked(strategy, federation, server_round, parameters, absences)
    for batch in in_batches(asked, strategy, federation):
        group, present = SimpleClientManager(), federation.all()
        group.clients = {name: present[name] for name in map(str, batch) if name in present}
        results += asking.results(strategy.configure_evaluate(server_round, parameters, group))
    scores: dict[str, Any] = central | strategy.aggregate_evaluate(server_round, results, [])[1]
    left_out = {**absences, **asking.absences, **evaluation.rejected}
    for client, why in sorted(left_out.items()):
        log.warning(
            "Round %d: the scores leave out %s: %s", server_round, federation.who(client), why
        )
    if left_out or (asked and strategy.plan.score is None):
        scores["evaluated"] = sorted({*strategy.plan.rows, *asked} - left_out.keys())
    return scores | ({"eval_bytes": sum(asking.traffic.values())} if asked else {})


def evaluate_masked(
    strategy: Strategy,
    federation: Federation,
    server_round: int,
    parameters: Parameters,
    absences: Absences,
) -> dict[str, Any]:
    """Score all sites or none: a sum without one, taken from a sum with it, would be its own."""
    evaluation, asking = (
        Coordinator.of(strategy).evaluation,
        QueryRunner(federation, is_masked=True),
    )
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
