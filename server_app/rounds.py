"""One round: instruct the cohort, aggregate what is sound, and evaluate."""

import logging
import math
import statistics
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes
from flwr.server.client_proxy import ClientProxy

from conf.errors import RunFailedError
from conf.schema import Config
from server_app.federation import Federation
from server_app.trouble import draw_trouble
from strategies.replies import NotFiniteError
from strategies.strategy import Strategy
from strategies.wire import payload_bytes

log = logging.getLogger("undrift")

Record = dict[str, Any]
"""A line of metrics.jsonl."""


def play_round(
    config: Config, strategy: Strategy, federation: Federation, server_round: int
) -> Record:
    started = time.perf_counter()
    record = _train(config, strategy, federation, server_round)
    if server_round % config.eval_every == 0 or server_round == config.rounds:
        record |= evaluate(strategy, federation, server_round)
    if not all(math.isfinite(value) for value in record.values() if isinstance(value, float)):
        raise _diverged(server_round, "the model's loss is not finite")
    return record | {"seconds": round(time.perf_counter() - started, 4)}


def evaluate(strategy: Strategy, federation: Federation, server_round: int) -> Record:
    parameters = strategy.initialize_parameters(federation)
    if central := strategy.evaluate(server_round, parameters):
        return dict(central[1])
    instructions = strategy.configure_evaluate(server_round, parameters, federation)
    results, absences = federation.evaluate(instructions)
    _, scores = strategy.aggregate_evaluate(server_round, results, [])
    for client, why in sorted({**absences, **strategy.rejected}.items()):
        log.warning("Round %d: the scores leave out client %d: %s", server_round, client, why)
    evaluated = {int(proxy.cid) for proxy, _ in results} - strategy.rejected.keys()
    traffic = _bytes(instructions) + _bytes(results)
    return {**scores, "evaluated": sorted(evaluated), "eval_bytes": traffic}


def _train(config: Config, strategy: Strategy, federation: Federation, server_round: int) -> Record:
    faults, cohort = config.faults, strategy.cohort(server_round)
    trouble = draw_trouble(faults, config.seed, server_round, cohort)
    federation.await_clients(
        cohort, faults.min_replies, min(faults.timeout, faults.connect_timeout)
    )

    parameters = strategy.initialize_parameters(federation)
    instructions = strategy.configure_fit(server_round, parameters, federation)
    for proxy, instruction in instructions:
        if int(proxy.cid) in trouble.slow:
            instruction.config["work"] = faults.straggler_work
    results, absences = federation.fit(instructions)
    results = [(proxy, res) for proxy, res in results if int(proxy.cid) not in trouble.lost]
    _, metrics = strategy.aggregate_fit(server_round, results, [])

    accepted = [reply.client for reply in strategy.accepted]
    reasons = {**absences, **strategy.rejected, **trouble.lost}
    dropped = {c: str(reasons.get(c, "not connected")) for c in sorted({*cohort} - {*accepted})}
    _stop_if_diverged(config, strategy, server_round)
    if len(accepted) < faults.min_replies:
        causes = "; ".join(f"client {client}: {why}" for client, why in list(dropped.items())[:5])
        raise RunFailedError(
            f"round {server_round} had {len(accepted)} usable replies, "
            f"and faults.min_replies is {faults.min_replies} ({causes})"
        )
    for client in sorted(dropped.keys() - trouble.lost.keys()):
        log.warning("Round %d: dropped client %d: %s", server_round, client, dropped[client])
    return {
        "round": server_round,
        "clients": accepted,
        **metrics,
        "bytes_up": _bytes(results),
        "bytes_down": _bytes(instructions),
        **({"dropped": {str(client): why for client, why in dropped.items()}} if dropped else {}),
        **({"stragglers": trouble.slow} if trouble.slow else {}),
    }


def _stop_if_diverged(config: Config, strategy: Strategy, server_round: int) -> None:
    """Judge by the majority, so that one broken client is dropped instead of ending the run."""
    losses = [float(reply["loss"]) for reply in strategy.accepted]
    broken = sum(isinstance(error, NotFiniteError) for error in strategy.rejected.values())
    if broken > len(losses):
        raise _diverged(server_round, f"{broken} of {broken + len(losses)} replies are not finite")
    if not np.isfinite(strategy.weights.trainable).all():
        raise _diverged(server_round, "the weights are not finite")
    if losses and config.max_loss and (loss := statistics.median_low(losses)) > config.max_loss:
        raise _diverged(server_round, f"the loss {loss:.3g} is over max_loss={config.max_loss:g}")


def _diverged(server_round: int, sign: str) -> RunFailedError:
    return RunFailedError(f"training diverged in round {server_round}: {sign}; lower local.lr")


def _bytes(pairs: Iterable[tuple[ClientProxy, FitIns | FitRes | EvaluateIns | EvaluateRes]]) -> int:
    return sum(payload_bytes(message) for _, message in pairs)
