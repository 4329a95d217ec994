"""What chance in the test rows adds to a gain, from scores without each block of rows in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from task.data.blocks import BLOCKS
from task.data.splitting import FOLDS
from undrift.statistics.gains import Gain, RowVariance, mean_gain
from undrift.statistics.intervals import Variance, summed


class Scored(NamedTuple):
    """One method on the test rows of one split. NaN is a score that the rows do not define."""

    scores: np.ndarray
    """For each site."""
    without: np.ndarray
    """For each site, its score without each of the `BLOCKS` blocks of rows in turn."""
    rows: np.ndarray
    """Each site's number of test rows, where a group's count as one."""


@dataclass(frozen=True)
class Scale:
    """How a metric's scores were got, and how they are read."""

    is_error: bool
    is_share: bool
    """Whether they lie between 0 and 1."""
    is_cross_validated: bool
    """Otherwise every split tests the same rows."""

    @property
    def sign(self) -> int:
        return -1 if self.is_error else 1

    @property
    def limit(self) -> float:
        """The largest gain that there can be."""
        return 1.0 if self.is_share else math.inf

    def unit(self, score: float) -> float:
        """Return the size of score that a margin, or one row's effect, is a share of."""
        return 1.0 if self.is_share else abs(score)


def site_means(splits: Sequence[Scored]) -> np.ndarray:
    return _mean(np.array([split.scores for split in splits]))


def mean_score(splits: Sequence[Scored]) -> float:
    """Return the mean over sites of each one's mean over splits."""
    return float(_mean(site_means(splits)))


class Pair:
    """Two methods on the splits that both have."""

    def __init__(self, first: Sequence[Scored], second: Sequence[Scored], scale: Scale) -> None:
        count, self._scale = min(len(first), len(second)), scale
        (scores, without, rows), (theirs, theirs_without, _) = (
            map(np.array, zip(*each[:count], strict=True)) for each in (first, second)
        )
        self._gaps = scale.sign * (scores - theirs)
        self._swings = scale.sign * (without - theirs_without) - self._gaps[..., None]
        # A small site has fewer blocks, since each must be as large as its policy asks.
        self._blocks = ((without != scores[..., None]) | (self._swings != 0)).sum(2).max(0)
        self._rows, self._unit = rows, scale.unit(mean_score(second[:count]))
        self.splits = count
        self.sites: list[int] = np.flatnonzero(~np.isnan(self._gaps).all(0)).tolist()
        """Those that have a score."""

    def overall(self, error_rate: float, splits: int | None = None) -> Gain:
        """Return the mean gain over sites; with `splits`, as it would be after that many."""
        return self._over(self.sites, error_rate, splits or len(self._gaps))

    def is_always_ahead(self, margin: float, error_rate: float) -> bool:
        """Whether each split's gain is over `margin`, and their mean beyond the rows' chance."""
        gains = _mean(self._gaps.T)
        chance = summed(self._row_variance(self.sites, self.splits).parts).margin(error_rate)
        return bool((gains > margin).all() and gains.mean() > chance)

    def at(self, site: int, error_rate: float) -> Gain:
        return self._over([site], error_rate, len(self._gaps))

    def in_this_run(self, site: int, error_rate: float) -> Gain:
        """Return a site's gain from the models of one split, where only its rows are chance."""
        rows = RowVariance([self._in_one_split(site), Variance(self._one_row(site) ** 2)])
        gap = self._gaps[:1, site]
        return mean_gain(gap, rows, limit=self._scale.limit, error_rate=error_rate, runs=1)

    def _over(self, sites: list[int], error_rate: float, splits: int) -> Gain:
        gaps = self._gaps[:, sites]
        gaps = gaps[~np.isnan(gaps).all(1)]
        by_split = np.where(np.isnan(gaps), _mean(gaps), gaps).mean(1)
        rows = self._row_variance(sites, splits) if len(gaps) > 1 else None
        runs = len(gaps) * splits / len(self._gaps)
        return mean_gain(by_split, rows, limit=self._scale.limit, error_rate=error_rate, runs=runs)

    def _row_variance(self, sites: list[int], splits: int) -> RowVariance:
        parts, in_one_run, weight = [], 0.0, len(sites) ** -2
        for site in sites:
            variance, freedom = self._in_one_split(site)
            in_one_run += weight * variance
            # Only the first five splits bring new rows, and only those in which it has a score.
            scored = np.mean(~np.isnan(self._gaps[:, site]))
            folds = max(1, min(splits, FOLDS) * scored) if self._scale.is_cross_validated else 1
            parts.append(Variance(weight * variance / folds, freedom * folds))
            parts.append(Variance(weight * (self._one_row(site) / folds) ** 2))
        return RowVariance(parts, in_one_run)

    def _in_one_split(self, site: int) -> Variance:
        """Return the variance that a split's test rows give to a site's gain, by the jackknife."""
        is_scored = ~np.isnan(self._gaps[:, site])
        gaps, swings = self._gaps[is_scored, site], self._swings[is_scored, site]
        if np.isnan(swings).any():  # the score hangs on one block, so the jackknife is blind
            if self._scale.is_cross_validated and len(gaps) > 1:
                return Variance(gaps.var(ddof=1), min(1, (len(gaps) - 1) / FOLDS))
            return Variance(self._unit**2 / 4)
        squares, fourths = ((swings**power).sum(1).mean() for power in (2, 4))
        # Where a few rows decide the score, only those few say how much it varies.
        freedom = min(max(1, self._blocks[site] - 1), 3 * squares**2 / fourths if fourths else 1)
        return Variance(squares * (BLOCKS - 1) / BLOCKS, freedom)

    def _one_row(self, site: int) -> float:
        """One more row might tell the methods apart, even if none so far has."""
        return self._unit / self._rows[:, site].mean()


def _mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without NaN, and without NumPy's warning where all are."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 0) / (~np.isnan(values)).sum(0)
