"""Checks that every strategy must pass, a user's own included."""

import logging
import random
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from flwr.app import Message, MessageType, RecordDict

from conf.compose import compose_jobs
from conf.errors import BadInputError
from conf.overrides import Overrides
from server_app.loop import run_federation
from server_app.resuming import config_for
from server_app.run_folder import RunFolder
from strategies.strategy import Strategy
from undrift.local_engine import LocalGrid, simulated_nodes

# Sampling and several rounds make clients return to state that they left earlier.
PROBLEM = {"model": "mlp", "clients": 6, "fraction": 0.5, "rounds": 6, "local.steps": 3}

Mishap = Literal["unsent", "lost", "late", "garbled", "crash"]


class _Crash(BaseException):
    """Stands in for a kill."""


class _UnreliableGrid(LocalGrid):
    """Shuffles replies, counts payloads, and visits `mishap` on a client in every other round."""

    def __init__(self, clients: int, workers: int, mishap: Mishap | None) -> None:
        super().__init__(simulated_nodes(clients), workers)
        self._mishap = mishap
        self._late: list[Message] = []
        self._rounds = 0
        self.bytes_down = self.bytes_up = 0

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        if messages[0].metadata.message_type != MessageType.TRAIN:
            return super().send_and_receive(messages)
        self._rounds += 1
        mishap = self._mishap if self._rounds % 2 == 0 and len(messages) > 1 else None
        self.bytes_down += sum(_payload(message.content) for message in messages)
        replies = list(super().send_and_receive(messages[mishap == "unsent" :]))
        self.bytes_up += sum(_payload(reply.content) for reply in replies if reply.has_content())
        overdue, self._late = self._late, []
        if self._mishap == "crash" and self._rounds == 4:
            raise _Crash
        if mishap in ("lost", "late"):
            self._late = [replies.pop(0)][: mishap == "late"]
        elif mishap == "garbled":
            array = replies[0].content.array_records["fitres.parameters"]["0"]
            array.data = array.data[:-4]
        return random.Random(self._rounds).sample(replies + overdue, len(replies + overdue))


def _payload(content: RecordDict) -> int:
    """Count a fit message's bytes afresh, from what Flower was handed."""
    total = sum(len(a.data) for record in content.array_records.values() for a in record.values())
    for name in ("fitins.config", "fitres.metrics"):
        for key, value in content.config_records.get(name, {}).items():
            total += len(key) + (len(value) if isinstance(value, bytes | str) else 8)
    return total


class _Trials:
    """Runs one strategy under different conditions."""

    def __init__(self, overrides: Overrides, root: Path) -> None:
        self._overrides, self._root, self._count = overrides, root, 0
        self.reference = self.run()

    def run(self, changes: Overrides | None = None, mishap: Mishap | None = None) -> dict[str, Any]:
        self._count += 1
        self.folder = RunFolder(self._root / str(self._count))
        overrides = self._overrides | (changes or {}) | {"out": str(self.folder.path)}
        config = compose_jobs([overrides])[0][1]
        self.grid = _UnreliableGrid(config.clients or 1, config.workers, mishap)
        try:
            return run_federation(self.grid, config)
        except _Crash:
            grid = LocalGrid(simulated_nodes(config.clients or 1))
            return run_federation(grid, config_for({"resume": config.out}))

    def matches(self, summary: Mapping[str, Any]) -> bool:
        return bool(summary["weights_sha256"] == self.reference["weights_sha256"])


def _is_repeatable(trials: _Trials) -> bool:
    """the same seed must give the same weights on two workers, and another seed others"""
    return trials.matches(trials.run({"workers": 2})) and not trials.matches(
        trials.run({"seed": 1})
    )


def _resumes(trials: _Trials) -> bool:
    """a resumed run must equal an unbroken one; keep all that outlives a round in self.state"""
    same = trials.matches(trials.run(mishap="crash"))
    rounds = [record["round"] for record in trials.folder.metrics()]
    return same and rounds == list(range(1, trials.reference["rounds"] + 1))


def _survives_bad_replies(trials: _Trials) -> bool:
    """a lost, late or rejected reply must leave no more trace than a client that never trained"""
    mishaps: tuple[Mishap, ...] = ("unsent", "lost", "late", "garbled")
    return len({trials.run(mishap=mishap)["weights_sha256"] for mishap in mishaps}) == 1


def _skips_empty_clients(trials: _Trials) -> bool:
    """clients that the split leaves empty must be skipped"""
    trials.run({"partition": "dirichlet", "partition.alpha": 0.001, "clients": 30})
    rows = trials.folder.read().roster.rows()
    trained = {client for record in trials.folder.metrics() for client in record["clients"]}
    return 0 in rows.values() and all(rows[client] for client in trained)


def _counts_bytes(trials: _Trials) -> bool:
    """the reported bytes must equal the payloads"""
    summary, grid = trials.run(), trials.grid
    return (summary["bytes_up"], summary["bytes_down"]) == (grid.bytes_up, grid.bytes_down)


_CHECKS: tuple[Callable[[_Trials], bool], ...] = (
    _is_repeatable,
    _resumes,
    _survives_bad_replies,
    _skips_empty_clients,
    _counts_bytes,
)


def check_conformance(
    strategy: str | type[Strategy], settings: Mapping[str, Any] | None = None
) -> None:
    """Raise AssertionError, naming each promise that `strategy` breaks.

    `strategy` is a name or an importable class. `settings` are config keys, such as
    `{"strategy.mu": 0.1}`, on top of a small problem on `digits`.
    """
    overrides: Overrides = {**PROBLEM, "strategy": strategy, **(settings or {})}
    if "model._target_" in overrides:
        overrides["model"] = "custom"
    if not isinstance(strategy, str):
        if strategy.__module__ == "__main__" or "<locals>" in strategy.__qualname__:
            raise BadInputError(f"workers cannot import {strategy.__name__}; put it in a module")
        overrides = {"+" * key.startswith("strategy.") + key: v for key, v in overrides.items()}
        overrides |= {
            "strategy": "fedavg",
            "strategy.name": strategy.__name__,
            "strategy._target_": f"{strategy.__module__}:{strategy.__qualname__}",
        }
    log = logging.getLogger("undrift")
    was_disabled, log.disabled = log.disabled, True  # it would warn of the mishaps that we cause
    try:
        with tempfile.TemporaryDirectory() as root:
            trials = _Trials(overrides, Path(root))
            broken = [str(check.__doc__) for check in _CHECKS if not check(trials)]
    finally:
        log.disabled = was_disabled
    if broken:
        raise AssertionError("the strategy does not conform:\n- " + "\n- ".join(broken))
