"""Random-effects meta-analysis of one estimate from each site."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

LEVEL, BISECTIONS, QUANTILES = 0.95, 60, 200


@dataclass(frozen=True)
class RandomEffects:
    count: int
    mean: float
    low: float
    high: float
    new_low: float
    new_high: float
    """The interval for the true value at a new site, which is NaN with under three sites."""
    between: float
    """The variance of the sites' true values, tau²."""
    i_squared: float
    """The share of the estimates' variance that is more than chance (Higgins and Thompson)."""
    p_value: float
    """Of Cochran's Q, which tests whether all sites have one true value."""


def random_effects(estimates: ArrayLike, errors: ArrayLike) -> RandomEffects | None:
    """Pool the estimates that have a standard error, or return None if under two do.

    The variance between sites is Paule and Mandel's (1982), and the interval is Hartung and
    Knapp's (2001). Give the estimates on a scale where they are near normal, such as log odds.
    """
    values, variances = np.asarray(estimates, float), np.asarray(errors, float) ** 2
    is_known = np.isfinite(values) & np.isfinite(variances) & (variances > 0)
    values, variances, count = values[is_known], variances[is_known], int(is_known.sum())
    if count < 2:
        return None

    def fit(between: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each variance between sites: the mean, its variance, and Cochran's Q."""
        weights = 1 / (variances + between[:, None])
        mean = weights @ values / weights.sum(1)
        return mean, 1 / weights.sum(1), (weights * (values - mean[:, None]) ** 2).sum(1)

    # Paule and Mandel's variance makes Q its mean. The others make it each quantile in turn.
    quantiles = special.chdtri(count - 1, (np.arange(QUANTILES) + 0.5) / QUANTILES)
    targets = np.append(count - 1, quantiles)
    between, most = np.zeros(len(targets)), (count - 1) * values.var(ddof=1) / targets
    for _ in range(BISECTIONS):
        is_low = fit(middle := (between + most) / 2)[2] > targets
        between, most = np.where(is_low, middle, between), np.where(is_low, most, middle)
    # Hartung and Knapp's factor is 1 at this variance. Where it is less, it would narrow the
    # interval for sites that agree by luck, so it is never applied.
    (means, doubts, _), cochran = fit(between), float(fit(np.zeros(1))[2][0])
    mean, deviations = float(means[0]), np.sqrt(doubts + between)
    reach = float(special.stdtrit(count - 1, (1 + LEVEL) / 2) * np.sqrt(doubts[0]))
    new = float(special.stdtrit(count - 2, (1 + LEVEL) / 2) * deviations[0])
    if count > 2:
        new = max(new, _reach_of_mixture(means[1:] - mean, deviations[1:]))
    i_squared = 1 - (count - 1) / max(cochran, count - 1)
    p_value = float(special.chdtrc(count - 1, cochran))
    intervals = mean - reach, mean + reach, mean - new, mean + new
    return RandomEffects(count, mean, *intervals, float(between[0]), i_squared, p_value)


def _reach_of_mixture(shifts: np.ndarray, deviations: np.ndarray) -> float:
    """The usual range for a new site is too narrow where the variance between sites seems small
    by luck. This one is over all the variances that the estimates allow."""

    def excess(reach: float) -> float:
        ends = (special.ndtr((side * reach - shifts) / deviations) for side in (1, -1))
        return float(np.subtract(*ends).mean() - LEVEL)

    most = float(np.max(np.abs(shifts) + 2 * deviations))
    return float(optimize.brentq(excess, 0, most, xtol=1e-12 * most))


def from_sums(count: int, total: float, squares: float, variances: float) -> RandomEffects | None:
    """Pool estimates of which only sums are known: of them, their squares and their variances.

    They are taken to be equally precise, and then any with the same mean and spread will do.
    """
    mean, pattern = total / count, np.arange(count) - (count - 1) / 2
    spread = np.sqrt(max(0.0, squares - total * mean) / (pattern @ pattern))
    return random_effects(mean + spread * pattern, np.full(count, np.sqrt(variances / count)))
