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
    reach = float(special.stdtrit(count - 1, (1 + LEVEL) / 2) * np.sqrt(variance))
    new = float(special.stdtrit(count - 2, (1 + LEVEL) / 2) * np.sqrt(variance + between))
    i_squared = 1 - (count - 1) / max(cochran, count - 1)
    p_value = float(special.chdtrc(count - 1, cochran))
    intervals = mean - reach, mean + reach, mean - new, mean + new
    return RandomEffects(count, mean, *intervals, between, i_squared, p_value)
