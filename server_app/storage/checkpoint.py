"""All that the server needs in order to go on after a round, in one file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from conf.errors import BadInputError
from conf.schema import EarlyStopping
from strategies.base.strategy import Strategy
from task.files import Arrays, State, load_state, save_state
from task.models.weights import Weights
from task.objectives.scoring import SCORES

CLOSING = ("personal_by_client", "weights_sha256")
"""Scores of a last evaluation that only the summary holds."""
TOTALS = ("bytes_up", "bytes_down", "examples", "seconds")
_STATE, _MOMENTS = "state.", "moments."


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

    def advance(self, record: dict[str, Any]) -> None:
        self.round = record["round"]
        self.keep_scores(record)
        self.epsilon = record.get("epsilon")
        self.totals = {
            key: total + record[key] if key in record else None
            for key, total in self.totals.items()
        }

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
        value = self.scores[rule.metric] * (-1 if rule.metric == "val_loss" else 1)
        self.evaluations_since_best += 1
        if self.best is None or value > self.best:
            self.best, self.evaluations_since_best = value, 0

    def has_stalled(self, rule: EarlyStopping) -> bool:
        return rule.patience is not None and self.evaluations_since_best >= rule.patience


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Weights
    state: State
    versions: dict[int, int]
    moments: Arrays

    def restore(self, strategy: Strategy) -> None:
        strategy.weights, strategy.state = self.weights, self.state
        strategy.versions, strategy.moments = self.versions, self.moments


def save_checkpoint(path: Path, progress: Progress, strategy: Strategy) -> None:
    save_state(
        path,
        {
            "progress": asdict(progress),
            "versions": np.array(list(strategy.versions.items()), dtype=np.int64),
            **strategy.weights.sections(),
            **{_STATE + name: value for name, value in strategy.state.items()},
            **{_MOMENTS + name: value for name, value in strategy.moments.items()},
        },
    )


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    try:
        stored = load_state(path)
        return Checkpoint(
            Progress(**stored["progress"]),
            Weights.from_sections(stored),
            _below(stored, _STATE),
            dict(stored["versions"].tolist()),
            _below(stored, _MOMENTS),
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"{path} is damaged: {error}") from None


def _below(stored: State, prefix: str) -> State:
    return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
