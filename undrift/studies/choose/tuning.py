"""Tuning on validation rows: when a trial stops, which are skipped, and when it is all done."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conf.overrides import Overrides
from task.data.splitting import FOLDS

CHECKS = 10
"""A trial is scored so many times in the rounds that its config has."""
PATIENCE = 3
"""In checks."""
CLEARLY_BEHIND, RISING, NOTICEABLE, NOTICEABLE_LOSS = 0.02, 0.005, 0.001, 0.1
"""Shares of a score, or of the loss."""
UNSTABLE = 0.05
"""The runner-up is tried where a settled trial loses this share of its validation score."""
ENOUGH_ROWS = 100
"""With so many validation rows, one split settles the settings."""


@dataclass
class Curve:
    """A trial's validation scores so far, where higher is better."""

    step: int
    """The rounds between two checks."""
    patience: float = 0.5
    """As a share of the rounds that it took to get to its best."""
    scores: dict[int, float] = field(default_factory=dict)
    """By round."""
    improved: int = 0
    """The last round that was noticeably better than all before, by the score or the loss."""
    rounds: int = 0
    """The last round that was as good as any."""
    _score: float = -math.inf
    _loss: float = math.inf

    def add(self, now: int, score: float, loss: float | None = None) -> None:
        self.scores[now] = score
        best = max(self.scores.values())
        if score - self._score > NOTICEABLE * abs(score):
            self._score, self.improved = score, now
        if loss is not None and self._loss - loss > NOTICEABLE_LOSS * abs(loss):
            self._loss, self.improved = loss, now
        if self.improved == now or best - score <= NOTICEABLE * abs(best):
            self.rounds = now

    @property
    def has_stalled(self) -> bool:
        """Progress slows as training goes on, so the patience grows with it."""
        waited = max(self.scores, default=0) - self.improved
        return waited >= max(PATIENCE * self.step, self.patience * self.improved)

    @property
    def is_improving(self) -> bool:
        """By the last third's mean against the third before, since noise also sets records."""
        scores, third = [*self.scores.values()], max(1, len(self.scores) // 3)
        if len(scores) < 2 or self.has_stalled:
            return False
        before, last = map(statistics.fmean, (scores[-2 * third : -third], scores[-third:]))
        return last - before > RISING * abs(before)

    @property
    def level(self) -> float:
        """The mean of its best few scores, since one round's is largely chance."""
        return statistics.fmean(sorted(self.scores.values())[-PATIENCE:])

    def is_behind(self, other: "Curve") -> bool:
        now = max(self.scores)
        theirs = max((score for at, score in other.scores.items() if at <= now), default=-math.inf)
        return theirs - max(self.scores.values()) > CLEARLY_BEHIND * abs(theirs)


def has_held(score: float, when_tuned: float) -> bool:
    return when_tuned - score <= UNSTABLE * abs(when_tuned)


def is_past_the_peak(trial: Overrides, tried: Sequence[tuple[Overrides, Any]]) -> bool:
    """Whether, along one number, the merits of the `tried` already fall in `trial`'s direction."""
    for key, value in trial.items():
        line = [
            (own[key], merit)
            for own, merit in tried
            if own | {key: value} == trial and isinstance(own.get(key), int | float)
        ]
        if line and isinstance(value, int | float):
            peak, top = max(line, key=lambda point: point[1])
            if any(min(peak, value) < x < max(peak, value) and merit < top for x, merit in line):
                return True
    return False


def is_settled(picks: Sequence[int], validation_rows: float) -> bool:
    """Whether later splits need no tuning, after splits that picked these trials."""
    needed = 1 if validation_rows >= ENOUGH_ROWS else 2
    return len(picks) >= FOLDS or max(Counter(picks).values(), default=0) >= needed


def usual(facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return those of the last split on which the most frequent trial was picked."""
    trial = Counter(each["trial"] for each in facts).most_common(1)[0][0]
    return [each for each in facts if each["trial"] == trial][-1]
