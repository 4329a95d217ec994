"""Asynchronous rounds: clients work at their own pace, and a round is the next few arrivals."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from flwr.app import Error
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.server import SimpleClientManager

from server_app.nodes.clock import seconds_for
from server_app.nodes.federation import DEPARTURES, Federation
from server_app.nodes.messenger import Absences
from strategies.base.strategy import Strategy
from strategies.runtime.coordinator import Coordinator
from strategies.transport.flower import ClientProxy, compat
from strategies.transport.protocol import Refusal
from strategies.transport.wire import payload_bytes
from task.seeds import stream
from task.training.schedule import examples_seen

Instructions = Sequence[tuple[ClientProxy, FitIns]]
Arrival = tuple[int, int, FitRes | str]
"""A client, the round in which it started, and its reply or why there is none."""

_KEY = "flights"  # checkpoints hold the pending replies under it


@dataclass
class Buffer:
    results: list[tuple[ClientProxy, FitRes]] = field(default_factory=list)
    absences: Absences = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=lambda: {"bytes_up": 0, "bytes_down": 0})


def fill_buffer(strategy: Strategy, federation: Federation, server_round: int) -> Buffer:
    """Keep a cohort's worth of clients busy until enough have replied.

    A client that has replied waits for the step, or it would train on the same weights twice.
    """
    plan, size, buffer = strategy.plan, strategy.buffer_size() or 1, Buffer()
    pending = (_Simulated if federation.is_simulated else _Real)(strategy, federation)
    parameters, began = strategy.initialize_parameters(federation), dict[int, int]()
    drawn = min(len(plan.active), 2 * (plan.cohort_size + size))
    order = stream(plan.seed, "dispatch", server_round).choice(plan.active, drawn, replace=False)
    sound = 0
    while sound < size:
        if not pending.is_due():
            present, taken = federation.all(), {*pending.busy(), *began}
            idle = [str(c) for c in order if c not in taken and str(c) in present]
            group = SimpleClientManager()
            group.clients = {c: present[c] for c in idle[: plan.cohort_size - len(pending.busy())]}
            instructions = strategy.configure_fit(server_round, parameters, group)
            buffer.metrics["bytes_down"] += sum(payload_bytes(ins) for _, ins in instructions)
            pending.start(server_round, instructions)
        if not pending.busy():
            break
        client, started, reply = pending.next()
        began[client] = started
        if isinstance(reply, str) or str(client) not in federation.all():
            buffer.absences[client] = reply if isinstance(reply, str) else "not connected"
        else:
            buffer.results.append((federation.all()[str(client)], reply))
            buffer.metrics["bytes_up"] += payload_bytes(reply)
            sound += Coordinator.of(strategy).is_sound(client, started, reply)
    Coordinator.of(strategy).began = began
    buffer.metrics |= pending.end_round()
    return buffer


def pending_clients(strategy: Strategy) -> set[int]:
    """Return the simulated clients whose replies a resumed run would still take."""
    return {stored["client"] for stored in strategy.coordinator.state.get(_KEY, ())}


@dataclass(frozen=True, order=True)
class _PendingFit:
    due: float
    client: int
    began: int
    rows: int
    metrics: dict[str, Any]


class _Simulated:
    """Trains a client as it starts, and holds its reply, in the checkpoint too, until it is due."""

    def __init__(self, strategy: Strategy, federation: Federation) -> None:
        self._strategy, self._federation = strategy, federation
        state = strategy.coordinator.state
        self._now: float = state.get(f"{_KEY}.now", 0.0)
        self._held = {
            stored["client"]: (_PendingFit(**stored), state[f"{_KEY}.{stored['client']}"])
            for stored in state.get(_KEY, ())
        }
        self._absences: Absences = {}

    def busy(self) -> Collection[int]:
        return self._held.keys() | self._absences.keys()

    def is_due(self) -> bool:
        return any(fit.due <= self._now for fit, _ in self._held.values())

    def start(self, server_round: int, instructions: Instructions) -> None:
        plan, down = self._strategy.plan, {p.cid: payload_bytes(ins) for p, ins in instructions}
        results, absences = self._federation.fit(instructions)
        self._absences |= absences
        for proxy, reply in results:
            client, traffic = int(proxy.cid), down[proxy.cid] + payload_bytes(reply)
            examples = examples_seen(plan.config.local, plan.rows[client])
            due = self._now + seconds_for(self._strategy, client, examples, traffic)
            fit = _PendingFit(due, client, server_round, reply.num_examples, dict(reply.metrics))
            self._held[client] = fit, np.frombuffer(reply.parameters.tensors[0], np.uint8)

    def next(self) -> Arrival:
        if self._absences:
            client, why = self._absences.popitem()
            return client, 0, why
        fit, packed = self._held.pop(min(fit for fit, _ in self._held.values()).client)
        self._now = fit.due
        parameters = Parameters([packed.tobytes()], "numpy.ndarray")
        reply = FitRes(Status(Code.OK, ""), parameters, fit.rows, fit.metrics)
        return fit.client, fit.began, reply

    def end_round(self) -> dict[str, float]:
        coordinator, held = Coordinator.of(self._strategy), sorted(self._held.items())
        coordinator.state = {
            **{key: value for key, value in coordinator.state.items() if not key.startswith(_KEY)},
            **{f"{_KEY}.{client}": packed for client, (_, packed) in held},
            _KEY: [asdict(fit) for _, (fit, _) in held],
            f"{_KEY}.now": self._now,
        }
        return {"virtual_seconds": self._now}


class _Real:
    """Takes replies as they come. Work that is under way when a run ends is done again."""

    def __init__(self, strategy: Strategy, federation: Federation) -> None:
        self._federation = federation

    def busy(self) -> Collection[int]:
        return self._federation.pending_fits.clients()

    def is_due(self) -> bool:
        return False

    def start(self, server_round: int, instructions: Instructions) -> None:
        self._federation.pending_fits.start(server_round, instructions)

    def next(self) -> Arrival:
        client, began, reply = self._federation.pending_fits.next()
        if isinstance(reply, Error):
            if reply.code in (Refusal.NOT_JOINED, *DEPARTURES):
                self._federation.clients.pop(str(client), None)  # so that it is invited again
            return client, began, self._federation.explain(client, reply)
        try:
            return client, began, compat.recorddict_to_fitres(reply, True)
        except (KeyError, TypeError, ValueError):
            return client, began, "its reply is unreadable"

    def end_round(self) -> dict[str, float]:
        return {}
