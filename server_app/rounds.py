"""One round: instruct the cohort, aggregate what is sound, and evaluate."""

import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from flwr.common import FitIns, FitRes

from conf.errors import DIVERGED, RunFailedError
from conf.schema import Config
from server_app.nodes.asynchronous import fill_buffer
from server_app.nodes.federation import Federation
from server_app.nodes.masked_rounds import train_masked
from server_app.nodes.messenger import Absences
from server_app.nodes.simulated_faults import draw_faults
from server_app.querying import StrategyQueries, evaluate
from server_app.recovery import surviving_lost_state
from server_app.storage.progress import Record
from strategies.base.strategy import Strategy
from strategies.queries.base import Ask
from strategies.runtime.coordinator import Coordinator
from strategies.transport import keys
from strategies.transport.flower import ClientProxy
from strategies.transport.wire import NotFiniteError, payload_bytes
from task.models.weights import Weights

log = logging.getLogger("undrift")

MAX_GROWTH = 1e4


def run_round(
    config: Config,
    strategy: Strategy,
    federation: Federation,
    server_round: int,
    save: Callable[[], None],
) -> Record:
    """`save` writes the last round's checkpoint again, which a reset of the state needs."""
    started = time.perf_counter()
    train = functools.partial(
        _train_buffered if strategy.buffer_size() else _train,
        config,
        strategy,
        federation,
        server_round,
    )
    # Saved first, since clients will delete the versions that the old checkpoint names.
    if strategy.trains_clients:
        record = surviving_lost_state(strategy, server_round, train, save)
    else:
        record = _without_training(strategy, server_round)
    if askers := Coordinator.of(strategy).askers("between"):
        traffic = query(askers, strategy, federation)
        record |= {key: record[key] + count for key, count in traffic.items()}
        if not strategy.trains_clients and "train_loss" in strategy.notes:
            record["train_loss"] = float(strategy.notes.pop("train_loss"))
        record |= Coordinator.of(strategy).notes()
    is_last = server_round == config.rounds or bool(strategy.reason_to_stop())
    # Such sites send no scores. If they saw a model before it is committed, a kill and a resume
    # could show them a second one for the same round, which epsilon does not count.
    is_unscored = config.egress.updates == "clipped" and strategy.plan.has_real_sites
    if (server_round % config.eval_every == 0 or is_last) and not is_unscored:
        is_closing = is_last and not Coordinator.of(strategy).askers("after")
        record |= evaluate(strategy, federation, server_round, is_closing)
    if not all(math.isfinite(value) for value in record.values() if isinstance(value, float)):
        raise _diverged(strategy, server_round, "the model's loss is not finite")
    return record | {"seconds": round(time.perf_counter() - started, 4)}


def _without_training(strategy: Strategy, server_round: int) -> Record:
    plan, strategy.round, strategy.notes = strategy.plan, server_round, {}
    record = {"round": server_round, "clients": plan.active, "train_loss": None}
    return record | {"examples": sum(plan.rows.values()), "bytes_up": 0, "bytes_down": 0}


def query(
    askers: Iterable[Callable[[Ask], None]], strategy: Strategy, federation: Federation
) -> dict[str, int]:
    """Let the strategy's hooks and the refit query the clients, and return the traffic."""
    ask = StrategyQueries(strategy, federation)
    for asker in askers:
        asker(ask)
        floats = [np.asarray(vector, np.float32) for vector in strategy.weights[:2]]
        if any(new is not old for new, old in zip(floats, strategy.weights, strict=False)):
            strategy.weights = strategy.weights._replace(trainable=floats[0], buffers=floats[1])
        if not np.isfinite(strategy.weights.trainable).all():
            raise _diverged(
                strategy, strategy.round, "the weights are not finite after its queries"
            )
    return ask.runner.traffic


def _train(config: Config, strategy: Strategy, federation: Federation, server_round: int) -> Record:
    faults, cohort, coordinator = (
        config.faults,
        strategy.cohort(server_round),
        Coordinator.of(strategy),
    )
    simulated = draw_faults(faults, config.seed, server_round, cohort)
    needed = min(len(cohort), max(faults.min_replies, strategy.plan.aggregator.fewest))
    federation.await_clients(cohort, needed, min(faults.timeout, faults.connect_timeout))

    parameters = strategy.initialize_parameters(federation)
    instructions = strategy.configure_fit(server_round, parameters, federation)
    # The largest first, so that no worker is left with one at the end.
    instructions.sort(key=lambda order: -strategy.plan.rows[int(order[0].cid)])
    for proxy, instruction in instructions:
        if int(proxy.cid) in simulated.slow:
            instruction.config[keys.WORK] = faults.straggler_work
    if config.egress.is_masked:
        masked = train_masked(strategy, federation, instructions, simulated, needed)
        results, absences = masked.results, masked.absences
        traffic = {"bytes_up": masked.bytes_up, "bytes_down": masked.bytes_down}
    else:
        results, absences = federation.fit(instructions)
        results = [(proxy, res) for proxy, res in results if int(proxy.cid) not in simulated.lost]
        traffic = {"bytes_up": _bytes(results), "bytes_down": _bytes(instructions)}
    _, metrics = strategy.aggregate_fit(server_round, results, [])

    dropped = _review(strategy, federation, cohort, absences, simulated.lost, needed)
    accepted = [reply.client for reply in coordinator.accepted]
    if not config.egress.shows_cohorts:
        return {"round": server_round, "clients": None, **metrics, **traffic}
    return {
        "round": server_round,
        "clients": accepted,
        **metrics,
        **traffic,
        **({"dropped": {str(client): why for client, why in dropped.items()}} if dropped else {}),
        **({"stragglers": simulated.slow} if simulated.slow else {}),
    }


def _train_buffered(
    config: Config, strategy: Strategy, federation: Federation, server_round: int
) -> Record:
    faults, active = config.faults, strategy.plan.active
    seconds = min(faults.timeout, faults.connect_timeout)
    federation.await_clients(active, faults.min_replies, seconds, regroups=False)
    buffer = fill_buffer(strategy, federation, server_round)
    _, metrics = strategy.aggregate_fit(server_round, buffer.results, [])
    cohort = list(Coordinator.of(strategy).began) or active
    dropped = _review(strategy, federation, cohort, buffer.absences, {}, faults.min_replies)
    return {
        "round": server_round,
        "clients": [reply.client for reply in strategy.coordinator.accepted],
        **metrics,
        **buffer.metrics,
        **({"dropped": {str(client): why for client, why in dropped.items()}} if dropped else {}),
    }


def _review(
    strategy: Strategy,
    federation: Federation,
    cohort: Sequence[int],
    absences: Absences,
    simulated: Absences,
    needed: int,
) -> Absences:
    """Fail a round that diverged or had too few replies, and return who was dropped from it."""
    config, coordinator, server_round = (
        strategy.plan.config,
        Coordinator.of(strategy),
        strategy.round,
    )
    accepted, faults = [reply.client for reply in coordinator.accepted], config.faults
    reasons = {**absences, **coordinator.rejected, **simulated}
    dropped = {c: str(reasons.get(c, "not connected")) for c in sorted({*cohort} - {*accepted})}
    _stop_if_diverged(config, strategy, server_round)
    if len(accepted) < needed:
        rule = "faults.min_replies is" if needed <= faults.min_replies else "the aggregator needs"
        raise RunFailedError(
            f"round {server_round} had {len(accepted)} usable replies, "
            f"and {rule} {needed} ({federation.causes(dropped)})"
        )
    for client in sorted(dropped.keys() - simulated.keys()):
        log.warning(
            "Round %d: dropped %s: %s", server_round, federation.who(client), dropped[client]
        )
    return dropped


def _stop_if_diverged(config: Config, strategy: Strategy, server_round: int) -> None:
    """Judge by the majority, so that one broken client is dropped instead of ending the run."""
    accepted, rejected = strategy.coordinator.accepted, Coordinator.of(strategy).rejected
    sound = len(accepted)
    broken = sum(isinstance(error, NotFiniteError) for error in rejected.values())
    if broken > sound:
        raise _diverged(
            strategy, server_round, f"{broken} of {broken + sound} replies are not finite"
        )
    if not np.isfinite(strategy.weights.trainable).all():
        raise _diverged(strategy, server_round, "the weights are not finite")
    # Under attack, a ruined model is the result.
    if sound and config.max_loss and config.attack.name == "none" and config.egress.sums:
        loss = statistics.median_low(float(reply[keys.LOSS]) for reply in accepted)
        if loss > config.max_loss:
            over = f"the loss {loss:.3g} is over max_loss={config.max_loss:g}"
            raise _diverged(strategy, server_round, over)
        # A network whose units have all died has a small loss, however large its weights are.
        largest, limit = _largest(strategy.weights), max(MAX_GROWTH, config.max_loss)
        if largest > limit and largest > limit * _largest(strategy.plan.initial):
            raise _diverged(
                strategy, server_round, f"a weight has grown to {largest:.3g}, past max_loss"
            )


def _largest(weights: Weights) -> float:
    return float(np.abs(weights.trainable).max())


def _diverged(strategy: Strategy, server_round: int, sign: str) -> RunFailedError:
    remedies = ", or ".join(strategy.remedies)
    return RunFailedError(f"{DIVERGED} in round {server_round}: {sign}; {remedies}")


def _bytes(pairs: Iterable[tuple[ClientProxy, FitIns | FitRes]]) -> int:
    return sum(payload_bytes(message) for _, message in pairs)
