"""All that the server needs in order to go on after a round, in one file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from conf.errors import BadInputError
from conf.schema import EarlyStopping
from strategies.base import state
from strategies.base.strategy import Strategy
from task.files import State, load_state, save_state
from task.models.weights import Weights
from task.objectives.scoring import SCORES

CLOSING = ("personal_by_client", "weights_sha256")
"""Scores of a last evaluation that only the summary holds."""
TOTALS = ("bytes_up", "bytes_down", "examples", "seconds")
_STATE, _PARTS = "state.", "parts."


@dataclass
class Progress:
    round: int = 0
    scores: dict[str, Any] = field(default_factory=dict)
    """Of the current weights; empty if this round was not evaluated."""
    totals: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(TOTALS, 0))
    best: float | None = None
    evaluations_since_best: int = 0
    has_global_model: bool = True
    has_own_models: bool = False
    epsilon: float | None = None
    headline: str | None = None
    lower_is_better: list[str] = field(default_factory=list)
    closing_traffic: dict[str, int] = field(default_factory=dict)
    """Of the queries after the last round, which count only while it is the last."""
    logged: int | None = None
    """The lines of metrics.jsonl. Format 1 does not say, and has no checksum of them."""
    log_checksum: str = ""

    def advance(self, record: dict[str, Any]) -> None:
        self.round = record["round"]
        self.keep_scores(record)
        self.closing_traffic = {}
        self.epsilon = record.get("epsilon")
        self.totals = {
            key: total + record[key] if key in record else None
            for key, total in self.totals.items()
        }

    def add_traffic(self, traffic: dict[str, int]) -> dict[str, Any]:
        """Return the totals with `traffic` on top."""
        return self.totals | {key: self.totals[key] + count for key, count in traffic.items()}

    def keep_scores(self, record: dict[str, Any]) -> None:
        self.scores = {key: value for key, value in record.items() if key.startswith(SCORES)}

    def is_scored(self, clients: list[int]) -> bool:
        """Whether the current weights have scores that leave out no site."""
        return bool(self.scores) and self.scores.get("evaluated", clients) == clients

    def is_closed(self, clients: list[int]) -> bool:
        return self.is_scored(clients) and CLOSING[0] in self.scores

    def watch(self, rule: EarlyStopping) -> None:
        if rule.metric not in self.scores:
            return
        value = self.scores[rule.metric] * (-1 if self._is_error(rule.metric) else 1)
        self.evaluations_since_best += 1
        if self.best is None or value > self.best:
            self.best, self.evaluations_since_best = value, 0

    def _is_error(self, key: str) -> bool:
        return key.removeprefix("val_").removeprefix("personal_") in self.lower_is_better

    def has_stalled(self, rule: EarlyStopping) -> bool:
        return rule.patience is not None and self.evaluations_since_best >= rule.patience


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Weights
    state: State
    versions: dict[int, int]
    parts: State

    @classmethod
    def of(cls, progress: Progress, strategy: Strategy) -> Self:
        stored, coordinator = state.joined(strategy.state, {}), strategy.coordinator
        return cls(progress, strategy.weights, stored, coordinator.versions, coordinator.state)

    def restore(self, strategy: Strategy) -> None:
        if [*map(len, self.weights)] != [*map(len, strategy.weights)]:
            raise BadInputError("the model has other sizes than when the checkpoint was written")
        strategy.weights, strategy.state = self.weights, state.parted(self.state)[0]
        strategy.coordinator.versions, strategy.coordinator.state = self.versions, self.parts
        strategy.round = self.progress.round

    def save(self, path: Path) -> None:
        save_state(
            path,
            {
                "progress": asdict(self.progress),
                "versions": np.array(list(self.versions.items()), dtype=np.int64),
                **self.weights.sections(),
                **{_STATE + name: value for name, value in self.state.items()},
                **{_PARTS + name: value for name, value in self.parts.items()},
            },
        )


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    stored = load_state(path)
    format_1_parts = {key: stored[key] for key in stored if key.startswith("moments.")}
    try:
        return Checkpoint(
            Progress(**stored["progress"]),
            Weights.from_sections(stored),
            _below(stored, _STATE),
            dict(stored["versions"].tolist()),
            _below(stored, _PARTS) | format_1_parts,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"{path} is damaged: {error}") from None


def _below(stored: State, prefix: str) -> State:
    return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
