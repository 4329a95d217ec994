"""From the answers of sites with their own files, simulated or deployed, to a method's scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from strategies.runtime.comparison_queries import TALLY
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.scoring import is_error
from undrift.statistics.jackknife import Scored

MOST_TALLIED = 2**19
ALL_ROWS = -1


class Tested(NamedTuple):
    """One method on the test rows of one split."""

    each: Scored
    """By site, or by simulated client."""
    compared: Scored
    tallies: Arrays


def merit_from(answers: Sequence[Arrays], objective: Objective) -> tuple[float, float]:
    """Return what tuning maximises: the validation score, and then the loss for ties."""
    metric, loss = (float(_ratio(sum(own[name] for own in answers))) for name in ("score", "loss"))
    sign = -1 if is_error(objective, objective.metric) else 1
    return -math.inf if math.isnan(metric) else sign * metric, -math.inf if math.isnan(
        loss
    ) else -loss


def scores_from(answers: Sequence[Arrays], is_summed: bool = False) -> Tested:
    scores, without, units = (
        np.array([answer[name] for answer in answers]) for name in ("score", "without", "units")
    )
    each = Scored(_ratio(scores), _ratio(without), units.round().astype(np.int64))
    names = [name for name in answers[0] if name.startswith(TALLY)]
    tallies = {site: answer for site, answer in enumerate(answers) if each.rows[site]}
    if is_summed or len(answers) * sum(answers[0][name].size for name in names) > MOST_TALLIED:
        tallies = {ALL_ROWS: {name: np.sum([own[name] for own in answers], 0) for name in names}}
    named = {
        f"{site}.{name.removeprefix(TALLY)}": own[name]
        for site, own in tallies.items()
        for name in names
    }
    return Tested(each, each, named)


def _ratio(pairs: Any) -> np.ndarray:
    """Divide each total by the count beside it, which masking has rounded a little."""
    counts = pairs[..., 1].round()
    return pairs[..., 0] / np.where(counts, counts, np.nan)
