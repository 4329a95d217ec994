"""Kaplan-Meier curves from counts on a grid of times, made as coarse as a threshold needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from task.regression.wald import LEVEL

NEGLIGIBLE = 0.01
"""Of those at risk. Fewer censored than this, if too few to tell, count as at risk for longer."""
_ENOUGH = 1 - 1e-6


def round_step(horizon: float, most: int) -> float:
    """Return the least of 1, 2 or 5 times a power of ten that reaches `horizon` in `most` steps."""
    unit = 10.0 ** math.floor(math.log10(horizon / most))
    return next(size * unit for size in (1, 2, 5, 10, 20) if size * unit * most >= horizon)


def halfway(events: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """Return the number at risk in each step, if the censored leave halfway through it."""
    return np.asarray((events + censored)[::-1].cumsum()[::-1] - censored / 2)


class Intervals(NamedTuple):
    """One value for each step of the grid, up to and with its time, and a last for all later."""

    events: np.ndarray
    censored: np.ndarray
    exposed: np.ndarray
    """The number at risk that gives the exact estimate: it falls by `events / exposed`."""

    @classmethod
    def of(cls, times: np.ndarray, events: np.ndarray, grid: np.ndarray) -> Self:
        steps, size = np.searchsorted(grid, times), len(grid) + 1
        happened, censored = (np.bincount(steps, each, size) for each in (events, 1 - events))
        ordered = np.sort(times)
        moments, ties = np.unique(times[events == 1], return_counts=True)
        kept = np.ones(size)
        at_risk = len(times) - np.searchsorted(ordered, moments)
        np.multiply.at(kept, np.searchsorted(grid, moments), 1 - ties / at_risk)
        exposed = np.divide(happened, 1 - kept, halfway(happened, censored), where=happened > 0)
        return cls(happened, censored, exposed)

    def joined(self, steps: slice) -> tuple[float, float, float]:
        events, exposed = self.events[steps], self.exposed[steps]
        kept = np.prod(1 - events[events > 0] / exposed[events > 0])
        whole = events.sum() / (1 - kept) if events.any() else exposed.mean()
        return events.sum(), self.censored[steps].sum(), whole


def support_of(
    times: np.ndarray, events: np.ndarray, persons: np.ndarray | None, grid: np.ndarray
) -> np.ndarray:
    """Count the people with an event in each step, and the censored. Nobody counts twice."""
    counts, steps = [], np.searchsorted(grid, times)
    for rows in (np.flatnonzero(events == 1), np.flatnonzero(events == 0)):
        own = rows if persons is None else rows[np.unique(persons[rows], return_index=True)[1]]
        counts.append(np.bincount(steps[own], minlength=len(grid) + 1))
    return np.array(counts)


def coarsened(fine: Intervals, support: np.ndarray) -> np.ndarray:
    """Join steps until enough people have their event in each, or none do; so too the censored.

    `support` is in multiples of the threshold. Return a row that flags the last step of each
    interval, and then the rows of `Intervals`, whose values stand at those steps.
    """
    counts, size = np.array([fine.events, fine.censored]), len(fine.events)
    told, start, untold = np.zeros((4, size)), 0, 0

    def is_safe(kind: int, first: int, end: int) -> bool:
        return not counts[kind, first:end].any() or support[kind, first:end].sum() >= _ENOUGH

    for end in range(1, size):
        at_risk = counts[0, start:].sum() + counts[1, untold:].sum()
        events, _, exposed = fine.joined(slice(start, end))
        censored, tells_censored = counts[1, untold:end].sum(), is_safe(1, untold, end)
        is_rest_safe = (
            is_safe(0, end, size)
            and (
                is_safe(1, end if tells_censored else untold, size)
                # Then the number of events is withheld too, and only those at risk must be enough.
                or (not is_safe(1, 0, size) and counts[0, end:].any())
            )
        )
        is_negligible = censored <= NEGLIGIBLE * (at_risk - events)
        if is_safe(0, start, end) and (tells_censored or is_negligible) and is_rest_safe:
            own = (events, censored, exposed) if tells_censored else (events, 0, at_risk)
            told[:, end - 1], start, untold = (1, *own), end, end if tells_censored else untold
    if start:
        told[2, -1] = counts[0, start:].sum() + counts[1, untold:].sum()
    return told


def pooled(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Add sites' `coarsened` tables, at the times that all of them tell."""
    total, start = np.zeros_like(tables[0]), 0
    for end in (1 + np.flatnonzero(np.prod([table[0] for table in tables], 0))).tolist():
        steps = [start + np.flatnonzero(table[0, start:end]) for table in tables]
        each = [
            Intervals(*t[1:, s]).joined(slice(None)) for t, s in zip(tables, steps, strict=True)
        ]
        total[:, end - 1], start = (1, *np.sum(each, 0)), end
    total[2, -1] = sum(table[1:3, start:].sum() for table in tables)
    return total


@dataclass(frozen=True)
class Curve:
    """It starts just before time 0. The interval is Greenwood's, on the log-log scale."""

    times: np.ndarray
    survival: np.ndarray
    low: np.ndarray
    high: np.ndarray
    at_risk: np.ndarray
    """Those who are followed for longer than each time."""

    @classmethod
    def of(cls, told: np.ndarray, grid: np.ndarray) -> Self:
        from scipy import special  # slow to import

        at_risk = np.round(told[1:3].sum() - np.append(0, told[1:3].sum(0).cumsum()))
        steps = np.flatnonzero(told[0])
        steps = steps[at_risk[np.append(0, steps[:-1] + 1)[: len(steps)]] > 0]
        events, exposed = (np.append(n, told[row, steps]) for n, row in ((0, 1), (1, 3)))
        with np.errstate(all="ignore"):
            risks = np.where(events > 0, events / exposed, 0).clip(0, 1)
            survival = np.cumprod(1 - risks)
            error = np.sqrt(np.where(events > 0, risks / (exposed - events), 0).cumsum())
            power = np.exp(special.ndtri((1 + LEVEL) / 2) * error / np.log(survival))
            is_inside = (survival > 0) & (survival < 1)
            low, high = (np.where(is_inside, survival**p, survival) for p in (1 / power, power))
        return cls(np.append(0, grid[steps]), survival, low, high, at_risk[np.append(0, steps + 1)])

    def at(self, is_kept: np.ndarray) -> Self:
        return type(self)(*(values[is_kept] for values in vars(self).values()))
