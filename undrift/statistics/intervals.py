"""Means over seeds, and tests that pair runs by seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
LEVEL = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean with its sample deviation and t interval, which need two values."""

    count: int
    mean: float
    sd: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class PairedTest:
    first: str
    second: str
    difference: Estimate
    """The first's score less the second's, over the seeds that both completed."""
    p: float
    p_corrected: float
    """By Holm's method, over all the pairs of one problem."""
    higher: int = 0
    lower: int = 0
    """The seeds in which the first's score was the higher, and the lower."""


def estimate(
    values: Sequence[float], least: float = -np.inf, most: float = np.inf, overlap: float = 0
) -> Estimate:
    """`overlap` is Nadeau and Bengio's: test rows over training rows, if seeds redivide them."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(count, mean, None, None, None)
    sd = float(np.std(values, ddof=1))
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * sd * (1 / count + overlap) ** 0.5
    return Estimate(count, mean, sd, max(least, mean - margin), min(most, mean + margin))


def paired_tests(scores: Mapping[str, Mapping[int, float]]) -> list[PairedTest]:
    """Test every pair of methods that share two seeds or more."""
    differences = {
        (first, second): [scores[first][seed] - scores[second][seed] for seed in sorted(shared)]
        for first, second in combinations(scores, 2)
        if len(shared := scores[first].keys() & scores[second].keys()) > 1
    }
    plain = [_p_value(values) for values in differences.values()]
    return [
        PairedTest(
            *pair,
            estimate(values),
            p,
            corrected,
            sum(v > 0 for v in values),
            sum(v < 0 for v in values),
        )
        for (pair, values), p, corrected in zip(
            differences.items(), plain, holm(plain), strict=True
        )
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def _p_value(differences: Sequence[float]) -> float:
    if np.ptp(differences) > 1e-9 * np.abs(differences).max():
        return float(stats.ttest_1samp(differences, 0).pvalue)
    # Accuracies are coarse, so equal differences happen by chance. A t-test would be certain.
    return 2 * 0.5 ** len(differences) if differences[0] else 1.0
