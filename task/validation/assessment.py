"""Every score of a model on one site's rows, with an interval from the jackknife."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from task.data.blocks import blocks_of
from task.data.examples import Examples
from task.data.splitting import units_of
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.forecasts import Forecasts
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import score_names, scores_of
from task.seeds import stream
from task.validation.calibration import (
    CURVE,
    Calibration,
    Risks,
    calibration_of,
    kind_of,
)
from task.validation.scales import Estimate, Scale, scale_of, share_of

BLOCKS, BLOCKS_IN_TIME = 50, 15
"""Rows that are near in time are alike, so their blocks must be long."""
_BIASED = {"calibration_error"}
"""Chance only ever adds to it, so an interval around it would miss the truth."""


@dataclass(frozen=True)
class Assessment:
    rows: int = 0
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, len(CURVE))))
    is_partial: bool = False
    """Whether a small cell has cost it any score."""


def scales_of(objective: Objective) -> dict[str, Scale]:
    """Return every score that an assessment may have."""
    names = [name for name in score_names(objective) if name not in _BIASED]
    scales = {name: scale_of(objective, name) for name in [*names[1:], names[0]]}
    return scales | (kind.scales if (kind := kind_of(objective)) else {})


def assess(
    objective: Objective, examples: Examples, outputs: np.ndarray, min_rows: int = 1
) -> Assessment:
    """Nothing in it rests on fewer than `min_rows` people."""
    if examples.count_people() < min_rows:
        return Assessment(is_partial=bool(len(examples)))
    scored, scales = ScoredRows(objective, examples.labels, outputs), scales_of(objective)
    tally, is_partial = scored.told(examples.people, min_rows)
    allowed = {*scores_of(objective, tally)}
    if is_partial and not np.ptp(outputs.argmax(-1)):  # it would count the small class
        allowed.discard("accuracy")
    calibration = calibration_of(objective, examples.labels, outputs)
    if calibration and calibration.has_small_cell(examples.people, min_rows):
        calibration, is_partial = None, True
    allowed |= {*calibration.scales} if calibration else set()

    def scores(rows: np.ndarray) -> dict[str, float]:
        found = _scores(scored.select(rows), calibration and calibration.select(rows))
        return {name: score for name, score in found.items() if name in allowed}

    units, counts = units_of(examples), objective.support(np.asarray(examples.labels))
    everyone = int(units.max()) + 1
    rarest = min(everyone, max(min_rows, counts[counts > 0].min(initial=everyone)))
    binomial = _denominators(objective, counts, len(examples))
    are_independent = everyone == len(examples) and examples.times is None
    estimates = {}
    for name, (value, without) in _jackknife(scores, _blocks(objective, examples, units)).items():
        is_share = scales.get(name) is Scale.LOG_ODDS
        if is_share and name in binomial and (are_independent or value in (0, 1)):
            estimates[name] = share_of(value, min(everyone, binomial[name]))
        elif is_share and value in (0, 1):  # no block would move it
            estimates[name] = share_of(value, everyone if name == "observed" else rarest)
        elif name in scales:
            unseen = _unseen_variance(tally) if name == "balanced_accuracy" else 0
            estimates[name] = _estimate(scales[name], value, without, unseen)
    if not calibration:
        return Assessment(len(examples), estimates, is_partial=is_partial)
    curve = calibration.curve(examples.people, min_rows)
    return Assessment(len(examples), estimates, curve[np.isfinite(curve).all(1)], is_partial)


def scores_on(objective: Objective, labels: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
    """Return the scores alone, with no intervals."""
    calibration = calibration_of(objective, labels, outputs)
    return _scores(ScoredRows(objective, labels, outputs), calibration)


def _scores(scored: ScoredRows, calibration: Calibration | None) -> dict[str, float]:
    found = scored.scores | (calibration.scores() if calibration else {})
    if "auroc" in found and type(calibration) is Risks:  # a tally's is from a histogram
        found["auroc"] = calibration.auroc
    return found


def _denominators(objective: Objective, counts: np.ndarray, rows: int) -> dict[str, int]:
    """Return the scores that are a plain share of rows, each with the number of those."""
    if not isinstance(objective, Classes):
        return {"exact_match": rows}
    by_class = zip(("specificity", "sensitivity"), counts.tolist(), strict=False)
    return {"accuracy": rows, "observed": rows, **dict(by_class)}


def _unseen_variance(tally: Arrays) -> float:
    """A class that is nearly always right, or wrong, varies more than its few rows can show."""
    if "counts" not in tally:
        return 0
    actual, _, correct = tally["counts"][:, tally["counts"][0] > 0]
    is_extreme = np.minimum(correct, actual - correct) < 3
    return float(((2 / (actual[is_extreme] + 4) / len(actual)) ** 2).sum())


def _blocks(objective: Objective, examples: Examples, units: np.ndarray) -> np.ndarray:
    """A person's rows stay in one block."""
    one_site = np.zeros(len(units), np.int64)
    if isinstance(objective, Forecasts):  # whose windows are in order
        return blocks_of(one_site, units, np.arange(len(units)), most=BLOCKS_IN_TIME)
    if examples.times is not None:
        return blocks_of(one_site, units, examples.times, most=BLOCKS_IN_TIME)
    return blocks_of(one_site, units, stream(0, "blocks").random(len(units)), most=BLOCKS)


def _jackknife(
    scores: Callable[[np.ndarray], Mapping[str, float]], blocks: np.ndarray
) -> dict[str, tuple[float, np.ndarray]]:
    """Return each score that the rows define, and its values without each block in turn."""
    with np.errstate(all="ignore"):
        whole, numbers = scores(np.ones(len(blocks), bool)), np.unique(blocks)
        parts = [scores(blocks != number) for number in numbers] if len(numbers) > 1 else [{}]
    return {
        name: (value, np.array([part.get(name, math.nan) for part in parts]))
        for name, value in whole.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _estimate(scale: Scale, value: float, without: np.ndarray, unseen: float) -> Estimate:
    if not np.isfinite(without).all():  # it hangs on one block
        return Estimate(value)
    swings, count = without - without.mean(), len(without)
    squares, fourths = float((swings**2).sum()), float((swings**4).sum())
    freedom = count - 1.0
    if fourths and scale is not Scale.LOG_ODDS:
        # Where a few rows decide the score, only those few say how much it varies.
        freedom = min(freedom, 3 * squares**2 / fourths)
    return scale.estimate(value, squares * (count - 1) / count + unseen, freedom)
