"""The quartiles of all sites together, from masked counts alone."""

import math
from dataclasses import replace

import numpy as np

from strategies.queries.ranks import Ranks
from task.data.profile import PROBABILITIES, QUARTILES, Profile
from undrift.studies.backend import Sites

PASSES, PIECES = 3, 16
REACH = 2.0
"""By Cantelli's inequality, a quartile is within √3 deviations of the mean."""


def with_quartiles(total: Profile, sites: Sites) -> Profile:
    """Narrow an interval around each quartile, as long as each part keeps enough rows."""
    fewest = 2 * sites.config.policy.min_rows
    told = {n: v for n, v in total.variables.items() if v.sd >= 0 and v.filled >= 2 * fewest + 1}
    if not told:
        return total
    rows, means, sds = np.array([(v.filled, v.mean, v.sd) for v in told.values()]).T[
        ..., None, None
    ]
    wanted, ones = rows[..., 0] * PROBABILITIES[QUARTILES], np.ones((len(QUARTILES), 1))
    ends, ranks = (means + REACH * sds * [-1, 1]) * ones, rows * [0, 1] * ones
    for _ in range(PASSES):
        pieces = (np.diff(ranks) // fewest).clip(1, PIECES)
        points = ends[..., :1] + np.diff(ends) * np.minimum(np.arange(PIECES + 1) / pieces, 1)
        flat, is_upper = (each.reshape(len(told), -1) for each in (points, points > means))
        answer = sites.sum(Ranks(numbers=[*told], points=flat, is_upper=is_upper))
        tails = np.nan_to_num(answer["rows"]).reshape(points.shape)
        counts = np.where(points > means, rows - tails, tails)
        above = (counts < wanted[..., None]).sum(-1, keepdims=True).clip(1, PIECES)
        ends, ranks = (
            np.take_along_axis(a, above - np.array([1, 0]), -1) for a in (points, counts)
        )
    variables = dict(total.variables)
    for place, (name, variable) in enumerate(told.items()):
        quantiles = variable.quantiles.copy()
        quantiles[QUARTILES] = [
            _within(*each, fewest)
            for each in zip(ends[place], ranks[place], wanted[place], strict=True)
        ]
        variables[name] = replace(variable, quantiles=quantiles)
    return replace(total, variables=variables)


def _within(ends: np.ndarray, ranks: np.ndarray, wanted: float, fewest: int) -> float:
    """An interval that stays full has one value many times, which is most likely a round one."""
    value = float(np.interp(wanted, ranks, ends))
    if ranks[1] - ranks[0] >= fewest and ends[1] > ends[0]:
        for digits in range(-1 - math.floor(math.log10(ends[1] - ends[0])), 16):
            if ends[0] < (rounded := round(value, digits)) <= ends[1]:
                return rounded
    return value
