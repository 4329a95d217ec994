"""Checks that every strategy must pass, a user's own included."""

import random
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from flwr.app import Message, MessageType, RecordDict
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

from conf.compose import compose_jobs
from conf.errors import BadInputError
from conf.groups import import_from_here
from conf.overrides import Overrides
from server_app.loop import run_federation
from server_app.observers.console import muted
from server_app.startup.resuming import config_for
from server_app.storage.run_folder import RunFolder
from strategies.base.lookup import find_aggregator
from strategies.base.strategy import Strategy
from strategies.parts.privacy import KEY_BYTES
from task.files import write_atomically
from task.targets import find_target
from undrift.engines.local import LocalGrid, simulated_nodes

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
        is_fit = "fitins.config" in messages[0].content  # and not a stage of secure aggregation
        self._rounds += is_fit
        is_due = is_fit and self._rounds % 2 == 0 and len(messages) > 1
        mishap = self._mishap if is_due else None
        messages.sort(key=lambda message: message.metadata.dst_node_id)
        self.bytes_down += sum(_payload(message.content) for message in messages)
        replies = list(super().send_and_receive(messages[mishap == "unsent" :]))
        self.bytes_up += sum(_payload(reply.content) for reply in replies if reply.has_content())
        overdue, self._late = self._late, []
        if self._mishap == "crash" and self._rounds == 4:
            raise _Crash
        if mishap in ("lost", "late"):
            self._late = [replies.pop(0)][: mishap == "late"]
        elif mishap == "garbled":
            _garble(replies[0].content)
        return random.Random(self._rounds).sample(replies + overdue, len(replies + overdue))


def _garble(content: RecordDict) -> None:
    for array in content.array_records["fitres.parameters"].values():
        array.data = array.data[:-4]
    content.pop(RECORD_KEY_CONFIGS, None)


def _payload(content: RecordDict) -> int:
    """Count a fit message's bytes afresh, from what Flower was handed."""
    total = sum(len(a.data) for record in content.array_records.values() for a in record.values())
    for name in ("fitins.config", "fitres.metrics", RECORD_KEY_CONFIGS):
        for key, value in content.config_records.get(name, {}).items():
            values = value if isinstance(value, list) else [value]
            total += len(key) + sum(len(v) if isinstance(v, bytes | str) else 8 for v in values)
    return total


class _Trials:
    """Runs one strategy under different conditions."""

    def __init__(self, overrides: Overrides, root: Path) -> None:
        self._overrides, self._root, self._count = overrides, root, 0
        self.reference, self.reference_grid = self.run(), self.grid

    def run(self, changes: Overrides | None = None, mishap: Mishap | None = None) -> dict[str, Any]:
        self._count += 1
        self.folder = RunFolder(self._root / str(self._count))
        overrides = self._overrides | (changes or {}) | {"out": str(self.folder.path)}
        config = compose_jobs([overrides])[0][1]
        write_atomically(self.folder.privacy_key, bytes(KEY_BYTES))
        self.grid = _UnreliableGrid(config.clients or 1, config.workers, mishap)
        try:
            return run_federation(self.grid, config)
        except _Crash:
            grid = LocalGrid(simulated_nodes(config.clients or 1))
            return run_federation(grid, config_for({"resume": config.out}))

    def matches(self, summary: Mapping[str, Any]) -> bool:
        return _outcome(summary) == _outcome(self.reference)


def _outcome(summary: Mapping[str, Any]) -> str:
    return f"{summary['weights_sha256']} {summary['personal_by_client']}"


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
    return len({_outcome(trials.run(mishap=mishap)) for mishap in mishaps}) == 1


def _skips_empty_clients(trials: _Trials) -> bool:
    """clients that the split leaves empty must be skipped"""
    trials.run({"partition": "dirichlet", "partition.alpha": 0.001, "clients": 30})
    rows = trials.folder.read().roster.rows()
    trained = {client for record in trials.folder.metrics() for client in record["clients"] or ()}
    return 0 in rows.values() and all(rows[client] for client in trained)


def _counts_bytes(trials: _Trials) -> bool:
    """the reported bytes must equal the payloads"""
    summary, grid = trials.reference, trials.reference_grid
    return (summary["bytes_up"], summary["bytes_down"]) == (grid.bytes_up, grid.bytes_down)


_CHECKS: tuple[Callable[[_Trials], bool], ...] = (
    _is_repeatable,
    _resumes,
    _survives_bad_replies,
    _skips_empty_clients,
    _counts_bytes,
)


def check_conformance(
    strategy: str | type[Strategy],
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Raise AssertionError, naming each promise that `strategy` breaks.

    `strategy` is a name or an importable class. `settings` are config keys, such as
    `{"strategy.mu": 0.1}`, on top of a small problem on `digits`.
    """
    import_from_here()
    overrides: Overrides = {**PROBLEM, "strategy": strategy, **(settings or {})}
    if "model._target_" in overrides:
        overrides["model"] = "custom"
    if not isinstance(strategy, str):
        overrides = _with_class(overrides, strategy)
    if "fraction" not in (settings or {}) and _needs_larger_cohorts(overrides):
        overrides["fraction"] = 1.0
    # The log would warn of the mishaps that we cause.
    with muted("undrift"), tempfile.TemporaryDirectory() as root:
        trials = _Trials(overrides, Path(root))
        broken = [str(check.__doc__) for check in _CHECKS if not check(trials)]
    if broken:
        raise AssertionError("the strategy does not conform:\n- " + "\n- ".join(broken))


def _with_class(overrides: Overrides, kind: type) -> Overrides:
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        raise BadInputError(f"workers cannot import {kind.__name__}; put it in a module")
    return {"+" * key.startswith("strategy.") + key: v for key, v in overrides.items()} | {
        "strategy": "fedavg",
        "strategy.name": kind.__name__,
        "strategy._target_": f"{kind.__module__}:{kind.__qualname__}",
    }


def _needs_larger_cohorts(overrides: Overrides) -> bool:
    config = compose_jobs([overrides])[0][1]
    return (
        getattr(find_target(config.strategy["_target_"]), "needs_everyone", False)
        or find_aggregator(config).fewest > 2
        or config.privacy.secure_aggregation
    )
