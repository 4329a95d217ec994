"""The queries of a run: those of its strategy, and those for scores."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from flwr.common import Parameters
from flwr.server import SimpleClientManager

from server_app.nodes.federation import Federation
from server_app.nodes.messenger import Absences
from server_app.nodes.query_runner import Audience, QueryRunner
from server_app.recovery import surviving_lost_state
from strategies.base.strategy import Strategy
from strategies.queries.answers import as_result, as_tuples
from strategies.queries.base import Query, Shapes
from strategies.queries.strategy_sums import StrategySums
from strategies.runtime.coordinator import Coordinator
from task.files import Arrays

log = logging.getLogger("undrift")


class StrategyQueries:
    """The `ask` of a strategy's hooks."""

    def __init__(self, strategy: Strategy, federation: Federation) -> None:
        self._strategy, self._federation = strategy, federation
        self.runner = QueryRunner(federation, strategy.plan.config)

    def sum(self, query: Query, *, masked: bool = False, partial: bool = False) -> Arrays:
        return self._put(lambda audience: self.runner.sum(query, audience, masked, partial))

    def each(self, query: Query) -> dict[int, Arrays]:
        return self._put(lambda audience: self.runner.each(query, audience))

    def __call__(self, question: str, shapes: Shapes, /, **arguments: Any) -> Arrays:
        sizes: dict[str, int | tuple[int, ...]] = {**as_tuples(shapes)}
        return self.sum(StrategySums(question=question, sizes=sizes, arguments=arguments))

    def _put(self, ask: Callable[[Audience], Any]) -> Any:
        strategy, plan = self._strategy, self._strategy.plan
        audience = Audience(
            plan.active,
            len(plan.active) if strategy.needs_everyone else plan.config.faults.min_replies,
            strategy.initialize_parameters(self._federation),
            functools.partial(Coordinator.of(strategy).address, strategy.round),
            _at_once(strategy, self._federation),
        )
        found = surviving_lost_state(strategy, strategy.round, lambda: {"answer": ask(audience)})
        return found["answer"]


def _at_once(strategy: Strategy, federation: Federation) -> int | None:
    plan = strategy.plan
    return max(plan.cohort_size, plan.config.workers) if federation.is_simulated else None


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
    asked, results = evaluation.evaluators(server_round), []
    runner = QueryRunner(federation, strategy.plan.config)
    absences = {client: "not connected" for client in asked if str(client) not in federation.all()}
    if evaluation.is_masked and asked:
        return _evaluate_masked(strategy, federation, server_round, parameters, absences)
    # Asynchronous rounds wait for no site, unless its scores decide when to stop.
    is_needed = evaluation.is_closing or strategy.plan.config.early_stopping.patience
    busy = set() if is_needed else federation.pending_fits.clients()
    for batch in Audience(
        [c for c in asked if c not in busy], 0, at_once=_at_once(strategy, federation)
    ).groups():
        group, present = SimpleClientManager(), federation.all()
        group.clients = {name: present[name] for name in map(str, batch) if name in present}
        results += runner.results(strategy.configure_evaluate(server_round, parameters, group))
    scores: dict[str, Any] = central | strategy.aggregate_evaluate(server_round, results, [])[1]
    left_out = {**absences, **runner.absences, **evaluation.rejected}
    for client, why in sorted(left_out.items()):
        log.warning(
            "Round %d: the scores leave out %s: %s", server_round, federation.who(client), why
        )
    if left_out or (asked and (busy or strategy.plan.score is None)):
        scores["evaluated"] = sorted({*strategy.plan.rows, *asked} - left_out.keys() - busy)
    return scores | ({"eval_bytes": sum(runner.traffic.values())} if asked else {})


def _evaluate_masked(
    strategy: Strategy,
    federation: Federation,
    server_round: int,
    parameters: Parameters,
    absences: Absences,
) -> dict[str, Any]:
    """Score all sites or none: a sum without one, taken from a sum with it, would be its own."""
    evaluation, runner = (
        Coordinator.of(strategy).evaluation,
        QueryRunner(federation, strategy.plan.config),
    )
    asked, present = evaluation.evaluators(server_round), federation.all()
    scores: dict[str, Any] = {}
    if evaluation.is_closing or not absences:  # the last query also makes the sites' predictors
        group = SimpleClientManager()
        group.clients = {name: present[name] for name in map(str, asked) if name in present}
        orders = strategy.configure_evaluate(server_round, parameters, group)
        query = evaluation.wanted()
        if total := runner.masked(query, orders, query.shapes(), len(asked)):
            results = [(orders[0][0], as_result(total))]
            scores = dict(strategy.aggregate_evaluate(server_round, results, [])[1])
    if not scores:
        log.warning(
            "Round %d has no scores, since masked scores need a sound answer from every site (%s)",
            server_round,
            federation.causes(absences | runner.absences) or "their sum is impossible",
        )
    evaluated = sorted({*strategy.plan.rows, *asked}) if scores else []
    return scores | {"evaluated": evaluated, "eval_bytes": sum(runner.traffic.values())}
