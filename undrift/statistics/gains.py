"""One method's gain over another, for reports and choices alike.

A gain is the mean of paired differences, one for each run. Its variance has two parts: that
between runs, which more runs shrink, and that of the test rows, which they do not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np

from undrift.statistics.intervals import ERROR_RATE, Estimate, Variance, holm, summed

FEW_RUNS = 5

Verdict = Literal["better", "worse", "equivalent", "undecided"]


@dataclass(frozen=True)
class Gain(Estimate):
    """Positive when the first method is the better. An unbounded end is the scale's limit."""

    low: float = -math.inf
    high: float = math.inf
    p: float = 1.0

    @property
    def gain(self) -> float:
        return self.mean

    def verdict(self, margin: float) -> Verdict:
        if -margin <= self.low and self.high <= margin:
            return "equivalent"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "undecided"


@dataclass(frozen=True)
class RowVariance:
    """What chance in the test rows adds. Without it a gain speaks of these rows only."""

    parts: Sequence[Variance] = ()
    """Of the mean gain, where the rows were resampled."""
    in_one_run: float = 0.0
    """How much of the variance between runs those rows explain."""
    overlap: float = 0.0
    """Where they were not: Nadeau and Bengio's ratio of a run's test rows to its other rows."""


def mean_gain(
    differences: Sequence[float] | np.ndarray,
    rows: RowVariance | None = None,
    *,
    limit: float = math.inf,
    error_rate: float = ERROR_RATE,
    runs: float | None = None,
) -> Gain:
    """Without `rows` this is the paired t-test. `runs` projects it to that many runs.

    With `runs=1` the models are taken as they are, and only the rows are chance.
    """
    rows, count, mean = rows or RowVariance(), len(differences), float(np.mean(differences))
    sd = float(np.std(differences, ddof=1)) if count > 1 else None
    if sd is None:
        variance = summed(rows.parts) if runs == 1 and rows.parts else Variance(math.inf)
    else:
        runs = runs or count
        between = max(0, sd**2 - rows.in_one_run) * (1 / runs + rows.overlap)
        variance = summed([*rows.parts, Variance(between, runs - 1)])
        if runs < FEW_RUNS:  # they may agree by luck, and hide how much runs vary
            variance = Variance(variance.value, min(variance.freedom, runs - 1))
    if math.sqrt(variance.value) > 1e-9 * abs(mean):
        p = variance.p_value(mean)
    else:  # coarse scores are equal by chance, so this is the sign test, not a certainty
        p = 2 * 0.5**count if mean else 1.0
    margin = variance.margin(error_rate)
    return Gain(mean, max(-limit, mean - margin), min(limit, mean + margin), count, sd, p)


@dataclass(frozen=True)
class PairedTest:
    first: str
    second: str
    difference: Gain
    """The first's score less the second's, over the seeds that both completed."""
    p: float
    p_corrected: float
    """By Holm's method, over all the pairs of one problem."""
    higher: int
    lower: int
    """The seeds in which the first's score was the higher, and the lower."""


def paired_tests(scores: Mapping[str, Mapping[int, float]]) -> list[PairedTest]:
    """Test every pair of methods that share two seeds or more."""
    differences = {
        (first, second): np.array([scores[first][s] - scores[second][s] for s in sorted(shared)])
        for first, second in combinations(scores, 2)
        if len(shared := scores[first].keys() & scores[second].keys()) > 1
    }
    gains = [*map(mean_gain, differences.values())]
    corrected = holm([gain.p for gain in gains])
    return [
        PairedTest(*pair, gain, gain.p, p, int((each > 0).sum()), int((each < 0).sum()))
        for (pair, each), gain, p in zip(differences.items(), gains, corrected, strict=True)
    ]
