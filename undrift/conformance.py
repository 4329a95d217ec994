"""Checks that every strategy must pass, a user's own included."""

import random
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flwr.app import Message, MessageType, RecordDict

from conf.compose import compose_jobs
from conf.errors import BadInputError
from conf.groups import import_from_here
from conf.overrides import Overrides
from server_app.loop import run_federation
from server_app.muting import muted
from server_app.startup.planning import make_plan
from server_app.startup.resuming import config_for
from server_app.startup.simulation import simulated_split
from server_app.storage.checkpoint import load_checkpoint
from server_app.storage.run_folder import RunFolder
from strategies.base.strategy import Strategy
from strategies.fedavg import FedAvg
from strategies.queries.answers import target_of
from strategies.runtime.linearity import keeps_linear_promise
from strategies.runtime.lookup import find_aggregator, find_strategy
from strategies.runtime.scores_query import Scores
from strategies.transport.flower import RECORD_KEY_CONFIGS
from strategies.transport.keys import QUERY
from task.files import KEY_BYTES, write_atomically
from task.loading.data import loading_once
from task.targets import find_target
from task.training.process import preserving_global_state
from task.training.trainer import Trainer
from undrift.engines.local import LocalGrid, simulated_nodes

ROUNDING = 1e-6

# Sampling and several rounds make clients return to state that they left earlier.

PROBLEM = {"model": "mlp", "clients": 6, "fraction": 0.5, "rounds": 6, "local.steps": 3}

_PAYLOADS = (
    "fitins.config",
    "fitres.metrics",
    "evaluateins.config",
    "evaluateres.metrics",
    RECORD_KEY_CONFIGS,
)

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
        records = messages[0].content.config_records
        orders = {**records.get("fitins.config", {}), **records.get("evaluateins.config", {})}
        if messages[0].metadata.message_type == MessageType.QUERY or orders.get(QUERY) == target_of(
            Scores
        ):
            return super().send_and_receive(messages)
        is_fit = bool(orders) and QUERY not in orders  # nor a stage of secure aggregation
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
    """Count a message's bytes afresh, from what Flower was handed."""
    total = sum(len(a.data) for record in content.array_records.values() for a in record.values())
    for name in _PAYLOADS:
        for key, value in content.config_records.get(name, {}).items():
            values = value if isinstance(value, list) else [value]
            total += len(key) + sum(len(v) if isinstance(v, bytes | str) else 8 for v in values)
    return total


class _Trials:
    """Runs one strategy under different conditions."""

    def __init__(self, overrides: Overrides, root: Path) -> None:
        self.overrides, self._root, self._count = overrides, root, 0
        self.reference, self.reference_grid = self.run(), self.grid
        self.reference_folder = self.folder

    def run(self, changes: Overrides | None = None, mishap: Mishap | None = None) -> dict[str, Any]:
        self._count += 1
        self.folder = RunFolder(self._root / str(self._count))
        overrides = self.overrides | (changes or {}) | {"out": str(self.folder.path)}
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
    outcomes = [_outcome(trials.run(mishap=mishap)) for mishap in mishaps]
    if _is_asynchronous(trials):  # a garbled reply takes its time, and so delays its client
        outcomes.pop()
    return len(set(outcomes)) == 1


def _is_asynchronous(trials: _Trials) -> bool:
    kind = find_strategy(trials.reference_folder.read().config)[0]
    return kind.buffer_size is not Strategy.buffer_size


def _skips_empty_clients(trials: _Trials) -> bool:
    """clients that the split leaves empty must be skipped"""
    trials.run({"partition": "dirichlet", "partition.alpha": 0.001, "clients": 30, "rounds": 2})
    rows = trials.folder.read().participants.rows()
    trained = {client for record in trials.folder.metrics() for client in record["clients"] or ()}
    return 0 in rows.values() and all(rows[client] for client in trained)


def _counts_bytes(trials: _Trials) -> bool:
    """the reported bytes must equal the payloads"""
    summary, grid = trials.reference, trials.reference_grid
    if _is_asynchronous(trials):  # the replies that are still under way do not count yet
        return 0 < summary["bytes_up"] <= grid.bytes_up and summary["bytes_down"] == grid.bytes_down
    return (summary["bytes_up"], summary["bytes_down"]) == (grid.bytes_up, grid.bytes_down)


def _is_as_linear_as_it_says(trials: _Trials) -> bool:
    """with is_linear, aggregate() must give the same result for the mean of the replies"""
    run = trials.reference_folder.read()
    config, (kind, settings) = run.config, find_strategy(run.config)
    if not kind.is_linear:
        return True
    shares, _ = simulated_split(config, run.participants.clients, sites=[])
    trainer = Trainer.for_run(config.training, run.participants.signature, config.device)
    strategy = kind(make_plan(run, trainer, shares), settings)
    return all(keeps_linear_promise(strategy, p) for p in (True, False))


def _equals_fedavg(trials: _Trials) -> bool:
    """Whether the global model and every client's score are those of FedAvg."""
    config = trials.reference_folder.read().config
    if find_strategy(config)[0] is FedAvg:
        return False
    plain = {k: v for k, v in trials.overrides.items() if not k.lstrip("+").startswith("strategy")}
    fedavg = _Trials(plain, trials.folder.path / "fedavg")
    ours, theirs = (load_checkpoint(t.reference_folder.checkpoint) for t in (trials, fedavg))
    return bool(
        ours
        and theirs
        and np.allclose(ours.weights.trainable, theirs.weights.trainable, rtol=0, atol=ROUNDING)
        and trials.reference["personal_by_client"] == fedavg.reference["personal_by_client"]
    )


_CHECKS: tuple[Callable[[_Trials], bool], ...] = (
    _is_repeatable,
    _resumes,
    _survives_bad_replies,
    _skips_empty_clients,
    _counts_bytes,
    _is_as_linear_as_it_says,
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
    with (
        preserving_global_state(),
        loading_once(),
        muted("undrift"),
        tempfile.TemporaryDirectory() as root,
    ):
        trials = _Trials(overrides, Path(root))
        broken = [str(check.__doc__) for check in _CHECKS if not check(trials)]
        if _equals_fedavg(trials):
            warnings.warn(
                "the strategy's weights equal FedAvg's, so on this problem it changes nothing",
                stacklevel=2,
            )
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
        or config.egress.is_masked
    )
