"""A site's columns in summary, as `undrift describe` shows them and the findings compare them."""

import math
from dataclasses import dataclass, field

import numpy as np

STEPS = 40
PROBABILITIES = np.arange(1, STEPS) / STEPS
"""Those of `Variable.quantiles`."""
QUARTILES = [STEPS // 4 - 1, STEPS // 2 - 1, 3 * STEPS // 4 - 1]
LEVELS = (*map(str, range(-1, 10)), "no", "yes", "n", "y", "false", "true")
"""The values that a coded column can be told to have, without a name leaving its site."""


@dataclass(frozen=True)
class Variable:
    """One column at one site, or at several together. NaN is withheld, or not known."""

    title: str
    is_label: bool = False
    filled: float = math.nan
    """Rows that have a value. If `missing` is withheld, this is only near the truth."""
    missing: float = math.nan
    counts: dict[str, float] | None = None
    """Rows by category. None for a column of numbers."""
    mean: float = math.nan
    sd: float = math.nan
    quantiles: np.ndarray = field(default_factory=lambda: np.full(STEPS - 1, np.nan))
    levels: tuple[str, ...] = ()
    """Its few values, if they are codes. Under `task.positive`, the label's as the file has it."""
    codes: dict[float, float] = field(default_factory=dict)
    """Rows by each value that looks like a code for a missing one."""
    is_set: bool = False
    """Whether a row may have several categories."""
    events: tuple[str, ...] = ()
    """For the label: `task.positive`."""
    among: dict[str, float] = field(default_factory=dict)
    """For a total: by category, the filled rows of the sites that told their count of it."""

    @property
    def quartiles(self) -> np.ndarray:
        return self.quantiles[QUARTILES]

    @property
    def is_binary(self) -> bool:
        """Whether it holds only 0 and 1, which its mean and deviation tell."""
        if self.counts is not None or not (self.filled > 1 and 0 <= self.mean <= 1):
            return False
        variance = self.mean * (1 - self.mean) * self.filled / (self.filled - 1)
        return math.isclose(self.sd**2, variance, rel_tol=0.005)


@dataclass(frozen=True)
class Profile:
    rows: float
    people: float
    variables: dict[str, Variable]
    """By the keys of their titles."""
    no_outcome: float = 0
    """The rows that were left out for having none."""
