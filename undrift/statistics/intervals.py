"""Student's t intervals, for a variance in several parts, and Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

ERROR_RATE = 0.05


class Variance(NamedTuple):
    value: float
    freedom: float = math.inf
    """The degrees of freedom of its estimate."""

    def margin(self, error_rate: float) -> float:
        """Return half the width of the interval of a mean that has this variance."""
        if not math.isfinite(self.value):
            return math.inf
        return float(special.stdtrit(self.freedom, 1 - error_rate / 2)) * math.sqrt(self.value)

    def p_value(self, mean: float) -> float:
        return 2 * float(special.stdtr(self.freedom, -abs(mean) / math.sqrt(self.value)))


def summed(parts: Sequence[Variance]) -> Variance:
    """Add independent parts, with the degrees of freedom of Welch and Satterthwaite."""
    total = sum(part.value for part in parts)
    if not math.isfinite(total):
        return Variance(math.inf)
    doubt = sum(part.value**2 / part.freedom for part in parts)
    return Variance(total, total**2 / doubt if doubt else math.inf)


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval and sample deviation, which need two values."""

    mean: float
    low: float | None = None
    high: float | None = None
    count: int = 1
    sd: float | None = None


def estimate(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(mean)
    sd = float(np.std(values, ddof=1))
    margin = Variance(sd**2 / count, count - 1).margin(ERROR_RATE)
    return Estimate(mean, max(least, mean - margin), min(most, mean + margin), count, sd)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()
