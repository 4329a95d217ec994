"""Predictions beside outcomes: observed against expected, the calibration slope, and the curve."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy import optimize, special

from task.data.people import count_people, is_small, people_apart
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.numbers import Numbers
from task.objectives.survival import Survival
from task.validation.scales import Scale

BINS, FEWEST_IN_BIN = 10, 20
CURVE = ("rows", "expected", "observed")
LEAST_RISK = 1e-12
STEPS, CONVERGED, STEEPEST = 50, 1e-6, 20.0


@dataclass(frozen=True)
class Calibration:
    """Of predicted numbers. Its slope is that of least squares."""

    scales: ClassVar[dict[str, Scale]] = dict.fromkeys(
        ("observed", "expected", "slope"), Scale.PLAIN
    )

    outcomes: np.ndarray
    predictions: np.ndarray

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, outcomes=self.outcomes[rows], predictions=self.predictions[rows])

    @property
    def observed(self) -> float:
        return float(self.outcomes.mean())

    @property
    def expected(self) -> float:
        return float(self.predictions.mean())

    def scores(self) -> dict[str, float]:
        linear, slope = self._linear(), math.nan
        if np.ptp(linear) > 0:
            slope = self._slope((linear - linear.mean()) / linear.std()) / linear.std()
        return {"observed": self.observed, "expected": self.expected, "slope": slope}

    def has_small_cell(self, persons: np.ndarray | None, min_rows: int) -> bool:
        everyone = count_people(persons, np.ones(len(self.outcomes), bool))
        return bool(is_small(np.array([everyone, *self._cells(persons)]), min_rows).any())

    def curve(self, persons: np.ndarray | None, min_rows: int) -> np.ndarray:
        """Return a row of `CURVE` for each decile of the predictions, or fewer for few rows.

        A bin with a small cell is merged with its neighbour.
        """
        count = np.clip(len(self.outcomes) // FEWEST_IN_BIN, 1, BINS)
        cuts = np.quantile(self.predictions, np.arange(1, count) / count)
        places = np.searchsorted(cuts, self.predictions)
        bins = [np.flatnonzero(places == place) for place in np.unique(places)]

        def is_thin(rows: np.ndarray) -> bool:
            own = None if persons is None else persons[rows]
            return self.select(rows).has_small_cell(own, min_rows)

        while bins[1:] and any(thin := [*map(is_thin, bins)]):
            first = min(thin.index(True), len(bins) - 2)
            bins[first : first + 2] = [np.concatenate(bins[first : first + 2])]
        parts = map(self.select, bins)
        return np.array([(len(part.outcomes), part.expected, part.observed) for part in parts])

    def _cells(self, persons: np.ndarray | None) -> list[int]:
        return [people_apart(persons, self.outcomes)]

    def _linear(self) -> np.ndarray:
        return self.predictions

    def _slope(self, standard: np.ndarray) -> float:
        return float(np.mean(standard * self.outcomes))


class Risks(Calibration):
    """Of an event's risk. Its slope is that of a logistic regression on the log odds."""

    scales: ClassVar[dict[str, Scale]] = {
        "observed": Scale.LOG_ODDS,
        "expected": Scale.LOG_ODDS,
        "observed_to_expected": Scale.LOG,
        "slope": Scale.PLAIN,
    }

    def scores(self) -> dict[str, float]:
        scores = super().scores()
        ratio = scores["observed"] / scores["expected"] if scores["observed"] else math.nan
        return scores | {"observed_to_expected": ratio}

    @property
    def auroc(self) -> float:
        others, own = (np.sort(self.predictions[side]) for side in (~self._events, self._events))
        below = sum(np.searchsorted(others, own, side).sum() for side in ("left", "right"))
        return float(below / (2 * len(own) * len(others)))

    @property
    def _events(self) -> np.ndarray:
        return self.outcomes > 0

    def _cells(self, persons: np.ndarray | None) -> list[int]:
        return [count_people(persons, side) for side in (self._events, ~self._events)]

    def _linear(self) -> np.ndarray:
        return special.logit(self.predictions)

    def _slope(self, standard: np.ndarray) -> float:
        """It is undefined where the risks separate the outcomes, so that no fit converges."""
        design, fit = np.stack([np.ones_like(standard), standard]), np.zeros(2)
        for _ in range(STEPS):
            risks = special.expit(fit @ design)
            hessian = (design * (risks * (1 - risks))) @ design.T
            if not np.linalg.det(hessian) > LEAST_RISK:
                break
            fit += (step := np.linalg.solve(hessian, design @ (self.outcomes - risks)))
            if np.abs(step).max() < CONVERGED:
                return float(fit[1])
        return math.nan


class RisksByTime(Risks):
    """`outcomes` are an event and its duration, as a multiple of the time of the risks.

    The observed risk is Kaplan and Meier's. The slope is that of Cox's model, up to that time, on
    the logarithm of the predicted cumulative hazard.
    """

    @property
    def observed(self) -> float:
        durations = np.sort(self.outcomes[:, 1])
        times, events = np.unique(self.outcomes[self._events, 1], return_counts=True)
        alive = np.prod(1 - events / (len(durations) - np.searchsorted(durations, times)))
        return float(1 - alive) if durations[-1] >= 1 or not alive else math.nan

    @property
    def _events(self) -> np.ndarray:
        return (self.outcomes[:, 0] > 0) & (self.outcomes[:, 1] <= 1)

    def _linear(self) -> np.ndarray:
        return np.log(-np.log1p(-self.predictions))

    def _slope(self, standard: np.ndarray) -> float:
        order = np.argsort(earlier := -self.outcomes[:, 1])
        values, events = standard[order], self._events[order]
        at_risk = np.searchsorted(earlier[order], earlier[order][events], "right") - 1

        def gradient(slope: float) -> float:
            weights = np.exp(slope * values - np.max(slope * values))
            means = (weights * values).cumsum()[at_risk] / weights.cumsum()[at_risk]
            return float((values[events] - means).sum())

        if not gradient(-STEEPEST) > CONVERGED > -CONVERGED > gradient(STEEPEST):
            return math.nan
        return float(optimize.brentq(gradient, -STEEPEST, STEEPEST))


def kind_of(objective: Objective) -> type[Calibration] | None:
    """A subclass that predicts in its own way is calibrated only if it gives a risk."""
    own = type(objective)
    if isinstance(objective, Classes) and len(objective.classes) == 2:
        return Risks
    if isinstance(objective, Survival) and own.columns is Survival.columns:
        return RisksByTime
    is_plain = (own.columns, own.encode) == (Numbers.columns, Numbers.encode)
    return Calibration if is_plain and len(objective.targets) == 1 else None


def event_of(objective: Classes) -> int:
    return 1 if objective.event is None else objective.event


def calibration_of(
    objective: Objective, labels: np.ndarray, outputs: np.ndarray
) -> Calibration | None:
    if not (kind := kind_of(objective)):
        return None
    labels, outputs = np.asarray(labels, np.float64), outputs.astype(np.float64)
    if isinstance(objective, Numbers):
        return kind(*(each[:, 0] * objective.scale + objective.shift for each in (labels, outputs)))
    if isinstance(objective, Survival):
        risks = np.asarray(next(iter(objective.columns(outputs).values())))
        outcomes = labels / [1, np.float32(objective.times[0])]
    else:
        assert isinstance(objective, Classes)
        risks = objective.class_probabilities(outputs)[:, event_of(objective)]
        outcomes = (labels == event_of(objective)).astype(np.float64)
    return kind(outcomes, risks.clip(LEAST_RISK, 1 - LEAST_RISK))
