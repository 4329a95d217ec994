"""Scores from noisy counts, each with an interval, found by drawing the noise again."""

from typing import Any

import numpy as np

from task.objectives.base import Objective
from task.seeds import stream

DRAWS, CONFIDENCE = 500, 0.95
WIDEST = 0.25
"""The largest margin of a score that is given, or that share of a score above 1. An interval twice
as wide can hold both a coin's accuracy and a perfect one."""
WITHHELD = "withheld"


def noised_scores(
    objective: Objective, counts: np.ndarray, rows: float, deviation: float
) -> dict[str, Any]:
    """Each of `counts` has Gaussian noise of `deviation`. The intervals cover that noise alone.

    `rows` is about their true total.
    """
    noise = stream(0, "score intervals").normal(0, deviation, (DRAWS, *counts.shape))
    found, withheld = dict[str, Any](), []
    with np.errstate(all="ignore"):
        # Far outside what is possible, a score stays at its limit and would seem certain. Inside,
        # a rare class may seem commoner than it is. So the larger of the two margins counts.
        tables = counts, _nearest_possible(counts, rows)
        margins = [_margins(objective, table, noise) for table in tables]
        for name in margins[0] | margins[1]:
            score = float(objective.cell_scores(counts).get(name, np.nan))
            margin = max(each.get(name, np.inf) for each in margins)
            if not (np.isfinite(score) and margin <= WIDEST * max(1, abs(score))):
                withheld.append(name)
                continue
            ends = np.array([score - margin, score + margin])
            found |= {name: score, f"{name}_interval": ends.clip(0, 1) if 0 <= score <= 1 else ends}
    return found | ({WITHHELD: withheld} if withheld else {})


def _margins(objective: Objective, counts: np.ndarray, noise: np.ndarray) -> dict[str, float]:
    """Return how far the noise moves each score, towards the side on which it moves it more."""
    drawn, margins = [objective.cell_scores(counts + each) for each in noise], {}
    for name, centre in objective.cell_scores(counts).items():
        errors = np.array([each.get(name, np.nan) for each in drawn], float) - centre
        sides = (np.where(np.isnan(errors), np.inf, side * errors) for side in (1, -1))
        margins[name] = max(
            float(np.quantile(side, (1 + CONFIDENCE) / 2, method="higher")) for side in sides
        )
    return margins


def _nearest_possible(counts: np.ndarray, rows: float) -> np.ndarray:
    """Return the nearest counts that are not negative and add up to `rows`."""
    excess = (np.sort(counts, None)[::-1].cumsum() - rows) / np.arange(1, counts.size + 1)
    return (counts - excess.max()).clip(0)
