"""Cox's partial likelihood in one stratum, with Efron's (1977) rule for tied events.

Each event has a risk set: all who are still followed, less a share of those who have their event
at the same time. For the k-th of m tied events, from 0, that share is k / m.
"""

from dataclasses import dataclass

import numpy as np

from task.regression.families import weighted_products
from task.regression.sums import Sums


class RiskSets:
    """The rows must come in falling order of time, and some must have the event."""

    def __init__(self, times: np.ndarray, events: np.ndarray) -> None:
        self.events = np.flatnonzero(events)
        """The rows that have one."""
        falling, self._firsts, self.ties, self._sizes = np.unique(
            -times[self.events], return_index=True, return_inverse=True, return_counts=True
        )
        self._at_risk = np.searchsorted(-times, falling, side="right")
        self._latest = np.searchsorted(falling, -times)
        """For each row, the last time of an event at which it is at risk."""
        self.shares = (np.arange(len(self.events)) - self._firsts[self.ties]) / self._sizes[
            self.ties
        ]

    def over_risk_sets(self, values: np.ndarray) -> np.ndarray:
        """Sum the rows' values for each event."""
        whole = values.cumsum(0)[self._at_risk - 1][self.ties]
        return np.asarray(whole - self.shares[:, None] * self.over_ties(values[self.events]))

    def over_events(self, values: np.ndarray) -> np.ndarray:
        """Sum the events' values for each row, by its share in their risk sets."""
        by_time = np.add.reduceat(values, self._firsts)[::-1].cumsum(0)[::-1]
        sums = np.pad(by_time, [(0, 1), (0, 0)])[self._latest]
        sums[self.events] -= self.over_ties(self.shares[:, None] * values)
        return sums

    def over_ties(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.add.reduceat(values, self._firsts)[self.ties])

    def tied(self) -> np.ndarray:
        return np.asarray(self._sizes[self.ties])

    def clock(self) -> np.ndarray:
        """Return each event's time as the Kaplan-Meier risk just before it, less their mean."""
        survival = np.cumprod(np.append(1, (1 - self._sizes / self._at_risk)[:0:-1]))[::-1]
        return np.asarray(survival[self.ties].mean() - survival[self.ties])


@dataclass(frozen=True)
class PartialLikelihood:
    sets: RiskSets
    inputs: np.ndarray
    loss: float
    _hazards: np.ndarray
    _totals: np.ndarray
    _means: np.ndarray
    """Of the inputs in each event's risk set, weighted by the hazards."""

    @classmethod
    def at(cls, sets: RiskSets, inputs: np.ndarray, outputs: np.ndarray) -> "PartialLikelihood":
        """`outputs` is a column of log hazards."""
        outputs = outputs - outputs.max()
        totals = sets.over_risk_sets(hazards := np.exp(outputs))
        loss = float((np.log(totals) - outputs[sets.events]).sum())
        return cls(
            sets, inputs, loss, hazards, totals, sets.over_risk_sets(hazards * inputs) / totals
        )

    def sums(self) -> Sums:
        gradient = -self._residuals().sum(0, keepdims=True)
        return Sums(self.loss, gradient, self._information(np.ones(len(self._means))), np.zeros(1))

    def scores(self) -> np.ndarray:
        """Return each row's term of the gradient."""
        sets, inputs = self.sets, self.inputs
        exposed = inputs * sets.over_events(1 / self._totals)
        scores = self._hazards * (exposed - sets.over_events(self._means / self._totals))
        scores[sets.events] -= (
            inputs[sets.events] - sets.over_ties(self._means) / sets.tied()[:, None]
        )
        return np.asarray(scores)

    def trends(self) -> np.ndarray:
        """Return the sums that test for a trend in time of each coefficient.

        They are the trends' score, their information with the coefficients, and with themselves
        (Grambsch and Therneau, 1994).
        """
        clock = self.sets.clock()
        mixed = self._information(clock + 1) - self._information(np.ones(len(clock)))
        return np.vstack([clock @ self._residuals(), mixed, self._information(clock**2)])

    def _residuals(self) -> np.ndarray:
        """Schoenfeld's."""
        return np.asarray(self.inputs[self.sets.events] - self._means)

    def _information(self, weights: np.ndarray) -> np.ndarray:
        """Sum the risk sets' covariances, with a weight for each event that is never negative."""
        of_rows = self._hazards * self.sets.over_events(weights[:, None] / self._totals)
        squares = weighted_products(self.inputs, of_rows[:, 0].clip(0))
        return squares - weighted_products(self._means, weights)
