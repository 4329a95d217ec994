"""Random-effects meta-analysis of one estimate from each site."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

LEVEL, BISECTIONS = 0.95, 100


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

    def scatter(between: float) -> float:
        weights = 1 / (variances + between)
        return float(weights @ (values - np.average(values, weights=weights)) ** 2)

    between, most, cochran = 0.0, float(values.var(ddof=1)), scatter(0)
    for _ in range(BISECTIONS):
        middle = (between + most) / 2
        between, most = (middle, most) if scatter(middle) > count - 1 else (between, middle)
    weights = 1 / (variances + between)
    # Hartung and Knapp's factor is 1 at this variance. Where it is less, it would narrow the
    # interval for sites that agree by luck, so it is never applied.
    mean, variance = float(np.average(values, weights=weights)), 1 / weights.sum()
    return _pooled(count, mean, variance, between, cochran)


def _pooled(
    count: int, mean: float, variance: float, between: float, cochran: float
) -> RandomEffects:
    reach = float(special.stdtrit(count - 1, (1 + LEVEL) / 2) * np.sqrt(variance))
    new = float(special.stdtrit(count - 2, (1 + LEVEL) / 2) * np.sqrt(variance + between))
    i_squared = 1 - (count - 1) / max(cochran, count - 1)
    p_value = float(special.chdtrc(count - 1, cochran))
    intervals = mean - reach, mean + reach, mean - new, mean + new
    return RandomEffects(count, mean, *intervals, between, i_squared, p_value)


def from_sums(count: int, total: float, squares: float, variances: float) -> RandomEffects:
    """Pool estimates of which only sums are known: of them, their squares and their variances.

    All weigh the same, and the variance between sites is Hedges and Olkin's (1985).
    """
    mean, within = total / count, variances / count
    cochran = max(0.0, squares - total * mean) / within
    spread = within * max(1, cochran / (count - 1))
    return _pooled(count, mean, spread / count, spread - within, cochran)
