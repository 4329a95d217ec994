"""One round: instruct the cohort, aggregate what is sound, and evaluate."""

import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes
from flwr.server.client_manager import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from conf.errors import RunFailedError
from conf.schema import Config
from server_app.nodes.federation import Federation
from server_app.nodes.secure_exchange import SecureExchange
from server_app.nodes.trouble import draw_trouble
from server_app.recovery import surviving_lost_state
from strategies.base.replies import NotFiniteError
from strategies.base.strategy import Strategy
from strategies.transport.wire import payload_bytes
from task.models.weights import Weights

log = logging.getLogger("undrift")

MAX_GROWTH = 1e4

Record = dict[str, Any]
"""A line of metrics.jsonl."""


def play_round(
    config: Config,
    strategy: Strategy,
    federation: Federation,
    server_round: int,
    save: Callable[[], None],
) -> Record:
    """`save` writes the last round's checkpoint again, which a reset of the state needs."""
    started = time.perf_counter()
    train = functools.partial(_train, config, strategy, federation, server_round)
    # Saved first, since clients will delete the versions that the old checkpoint names.
    record = surviving_lost_state(strategy, server_round, train, save)
    if server_round % config.eval_every == 0 or server_round == config.rounds:
        record |= evaluate(strategy, federation, server_round, server_round == config.rounds)
    if not all(math.isfinite(value) for value in record.values() if isinstance(value, float)):
        raise _diverged(server_round, "the model's loss is not finite")
    return record | {"seconds": round(time.perf_counter() - started, 4)}


def evaluate(
    strategy: Strategy, federation: Federation, server_round: int, is_closing: bool
) -> Record:
    strategy.is_closing = is_closing
    attempt = functools.partial(_evaluate, strategy, federation, server_round)
    return surviving_lost_state(strategy, server_round, attempt)


def _evaluate(strategy: Strategy, federation: Federation, server_round: int) -> Record:
    parameters = strategy.initialize_parameters(federation)
    _, central = strategy.evaluate(server_round, parameters) or (0, {})
    asked, results, traffic = strategy.evaluators(server_round), [], 0
    absences = {client: "not connected" for client in asked if str(client) not in federation.all()}
    for group in _groups(strategy, federation, asked):
        instructions = strategy.configure_evaluate(server_round, parameters, group)
        answers, missing = federation.evaluate(instructions)
        results += answers
        absences |= missing
        traffic += _bytes(instructions) + _bytes(answers)
    scores: Record = central | strategy.aggregate_evaluate(server_round, results, [])[1]
    left_out = {**absences, **strategy.rejected}
    for client, why in sorted(left_out.items()):
        log.warning("Round %d: the scores leave out client %d: %s", server_round, client, why)
    if left_out or (asked and strategy.plan.score is None):
        scores["evaluated"] = sorted({*strategy.plan.rows, *asked} - left_out.keys())
    return scores | ({"eval_bytes": traffic} if asked else {})


def _groups(
    strategy: Strategy, federation: Federation, asked: list[int]
) -> Iterator[ClientManager]:
    """Ask simulated clients a cohort at a time, since each may be sent a model of its own."""
    plan = strategy.plan
    size = max(plan.cohort_size, plan.config.workers) if federation.is_simulated else len(asked)
    for start in range(0, len(asked), size or 1):
        group, present = SimpleClientManager(), federation.all()
        names = map(str, asked[start : start + size])
        group.clients = {name: present[name] for name in names if name in present}
        yield group


def _train(config: Config, strategy: Strategy, federation: Federation, server_round: int) -> Record:
    faults, cohort = config.faults, strategy.cohort(server_round)
    trouble = draw_trouble(faults, config.seed, server_round, cohort)
    needed = min(len(cohort), max(faults.min_replies, strategy.plan.aggregator.fewest))
    federation.await_clients(cohort, needed, min(faults.timeout, faults.connect_timeout))

    parameters = strategy.initialize_parameters(federation)
    instructions = strategy.configure_fit(server_round, parameters, federation)
    # The largest first, so that no worker is left with one at the end.
    instructions.sort(key=lambda order: -strategy.plan.rows[int(order[0].cid)])
    for proxy, instruction in instructions:
        if int(proxy.cid) in trouble.slow:
            instruction.config["work"] = faults.straggler_work
    if config.privacy.secure_aggregation:
        values = 1 + sum(section.size for section in strategy.expected().values())
        masked = SecureExchange(federation, values, trouble.lost)
        masked.run(server_round, instructions)
        results, absences = masked.results, masked.absences
        traffic = {"bytes_up": masked.bytes_up, "bytes_down": masked.bytes_down}
    else:
        results, absences = federation.fit(instructions)
        results = [(proxy, res) for proxy, res in results if int(proxy.cid) not in trouble.lost]
        traffic = {"bytes_up": _bytes(results), "bytes_down": _bytes(instructions)}
    _, metrics = strategy.aggregate_fit(server_round, results, [])

    accepted = [reply.client for reply in strategy.accepted]
    reasons = {**absences, **strategy.rejected, **trouble.lost}
    dropped = {c: str(reasons.get(c, "not connected")) for c in sorted({*cohort} - {*accepted})}
    _stop_if_diverged(config, strategy, server_round)
    if len(accepted) < needed:
        causes = "; ".join(f"client {client}: {why}" for client, why in list(dropped.items())[:5])
        rule = "faults.min_replies is" if needed <= faults.min_replies else "the aggregator needs"
        raise RunFailedError(
            f"round {server_round} had {len(accepted)} usable replies, "
            f"and {rule} {needed} ({causes})"
        )
    for client in sorted(dropped.keys() - trouble.lost.keys()):
        log.warning("Round %d: dropped client %d: %s", server_round, client, dropped[client])
    if config.privacy.noise and config.fraction < 1:  # epsilon holds only for secret cohorts
        return {"round": server_round, "clients": None, **metrics, **traffic}
    return {
        "round": server_round,
        "clients": accepted,
        **metrics,
        **traffic,
        **({"dropped": {str(client): why for client, why in dropped.items()}} if dropped else {}),
        **({"stragglers": trouble.slow} if trouble.slow else {}),
    }


def _stop_if_diverged(config: Config, strategy: Strategy, server_round: int) -> None:
    """Judge by the majority, so that one broken client is dropped instead of ending the run."""
    sound = len(strategy.accepted)
    broken = sum(isinstance(error, NotFiniteError) for error in strategy.rejected.values())
    if broken > sound:
        raise _diverged(server_round, f"{broken} of {broken + sound} replies are not finite")
    if not np.isfinite(strategy.weights.trainable).all():
        raise _diverged(server_round, "the weights are not finite")
    # Under attack, a wrecked model is the result.
    if sound and config.max_loss and config.attack.name == "none" and not config.privacy.noise:
        loss = statistics.median_low(float(reply["loss"]) for reply in strategy.accepted)
        if loss > config.max_loss:
            over = f"the loss {loss:.3g} is over max_loss={config.max_loss:g}"
            raise _diverged(server_round, over)
        # A network whose units have all died has a small loss, however large its weights are.
        largest, limit = _largest(strategy.weights), max(MAX_GROWTH, config.max_loss)
        if largest > limit and largest > limit * _largest(strategy.plan.initial):
            raise _diverged(server_round, f"a weight has grown to {largest:.3g}, past max_loss")


def _largest(weights: Weights) -> float:
    return float(np.abs(weights.trainable).max())


def _diverged(server_round: int, sign: str) -> RunFailedError:
    return RunFailedError(
        f"training diverged in round {server_round}: {sign}; lower local.lr, or set local.clip"
    )


def _bytes(pairs: Iterable[tuple[ClientProxy, FitIns | FitRes | EvaluateIns | EvaluateRes]]) -> int:
    return sum(payload_bytes(message) for _, message in pairs)
