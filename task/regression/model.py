"""A regression as it travels to a site, and one site's rows of it."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from conf.schema import Settings
from task.regression.cox import PartialLikelihood, RiskSets
from task.regression.expressions import Columns, Expression
from task.regression.families import Family, glm_sums, is_informative, own_intercepts
from task.regression.solver import MOST_COEFFICIENTS
from task.regression.sums import Intercepts, Sums


class Named(Settings):
    name: str
    value: Expression


class Model(Settings):
    family: Family
    required: list[str]
    """A row is left out if any of these columns is empty."""
    terms: Annotated[list[Named], Field(max_length=MOST_COEFFICIENTS)]
    outcomes: list[Named] = []  # noqa: RUF012
    """Whether a row is of each class but the first; or a number; or an event and its time."""
    offsets: list[Named] = []  # noqa: RUF012
    strata: list[Named] = []  # noqa: RUF012
    """The rows that agree in these have an intercept, or a baseline hazard, of their own."""
    references: list[Named] = []  # noqa: RUF012
    """The categories that others are compared with, whose sums follow from the rest."""

    @model_validator(mode="after")
    def _has_outcomes(self) -> Self:
        count = {"cox": 2, "logistic": len(self.outcomes) or 1}.get(self.family, 1)
        if self.outcomes and len(self.outcomes) != count:
            raise ValueError("the outcomes do not fit the family")
        return self

    @property
    def outputs(self) -> int:
        return len(self.outcomes) if self.family == "logistic" else 1

    @property
    def has_events(self) -> bool:
        return self.family != "linear" and self.outputs == 1 and bool(self.outcomes)

    @property
    def measured(self) -> list[Named]:
        return [*self.terms, *self.outcomes, *self.offsets]


def complete_rows(columns: Columns, rows: int, required: Sequence[str]) -> np.ndarray:
    is_missing = np.zeros(rows, bool)
    for name in required:
        is_missing |= np.isnan(columns(name))
    return np.flatnonzero(~is_missing)


def values_of(expressions: Sequence[Expression], columns: Columns, rows: np.ndarray) -> np.ndarray:
    """Return a column for each expression, of these rows."""
    table = np.empty((len(rows), len(expressions)), order="F")
    for values, expression in zip(table.T, expressions, strict=True):
        values[:] = expression.values(lambda name: columns(name)[rows], len(rows))
    return table


def ordered_rows(model: Model, columns: Columns, rows: int) -> tuple[np.ndarray, list[slice]]:
    """Return the complete rows, by stratum and for Cox by falling time, and each stratum."""
    kept = complete_rows(columns, rows, model.required)
    strata = values_of([each.value for each in model.strata], columns, kept)
    times = [model.outcomes[1].value] if model.family == "cox" else []
    keys = [*-values_of(times, columns, kept).T, *strata.T]
    order = np.lexsort(keys) if keys else np.arange(len(kept))
    edges = [0, *1 + np.flatnonzero(np.diff(strata[order], axis=0).any(1)), len(kept)]
    return kept[order], [slice(*pair) for pair in itertools.pairwise(edges) if len(kept)]


@dataclass(frozen=True)
class Scaling:
    """The terms that Newton's method works in, which keep its sums precise."""

    shift: np.ndarray
    scale: np.ndarray
    """One for each term, and a last for a linear outcome."""
    has_intercept: bool
    """Whether the first coefficient is an intercept that all rows share."""

    @classmethod
    def of(
        cls, model: Model, moments: np.ndarray, rows: int, has_intercept: bool, is_centred: bool
    ) -> Self:
        """`moments` are the sums, and the sums of squares, of what the model measures."""
        means, squares = moments[:, : len(model.terms) + 1] / rows
        shift = means.copy() if has_intercept or is_centred else np.zeros_like(means)
        scale = np.sqrt(np.maximum(squares - shift**2, 1e-14 * squares))
        if model.family != "linear":
            shift[-1], scale[-1] = 0, 1
        return cls(shift, np.where(scale > 0, scale, 1), has_intercept)

    def basis(self, centres: np.ndarray) -> np.ndarray:
        """From its coefficients to an intercept and slopes of the terms, less `centres`."""
        slopes = np.vstack([centres - self.shift[:-1], np.eye(len(centres))]) / self.scale[:-1]
        return np.hstack([np.eye(len(slopes), 1), slopes]) if self.has_intercept else slopes

    @property
    def to_units(self) -> np.ndarray:
        whole = self.basis(np.zeros(len(self.scale) - 1)) * self.scale[-1]
        return whole if self.has_intercept else whole[1:]


@dataclass(frozen=True)
class Stratum:
    rows: slice
    centres: np.ndarray
    """What has been taken from its terms."""
    is_informative: bool
    risk_sets: RiskSets | None


class SiteRows:
    """One site's rows of a model."""

    def __init__(
        self, model: Model, table: np.ndarray, strata: Sequence[slice], units: np.ndarray | None
    ) -> None:
        """`table` has a column of 1 and then all that the model measures, and is changed in place.

        `units` numbers each row's patient, if any has several.
        """
        self.family, self.count, self.units = model.family, len(table), units
        measured, terms = table[:, 1:], 1 + len(model.terms)
        self.moments = np.array([measured.sum(0), np.einsum("ij,ij->j", measured, measured)])
        self.inputs, self.outcomes, offsets = np.split(
            table, [terms, terms + len(model.outcomes)], 1
        )
        self.offset = offsets.sum(1, keepdims=True)
        self.strata = [self._centred(rows) for rows in strata] if model.outcomes else []

    def _centred(self, rows: slice) -> Stratum:
        terms, outcomes = self.inputs[rows, 1:], self.outcomes[rows]
        terms -= (first := terms[0].copy())  # so that a constant term becomes exactly 0
        terms -= (rest := terms.mean(0))
        counts, sets = is_informative(self.family, outcomes), None
        if counts and self.family == "cox":
            sets = RiskSets(outcomes[:, 1], outcomes[:, 0])
        return Stratum(rows, first + rest, counts, sets)

    @property
    def patients(self) -> int:
        return self.count if self.units is None else len(np.unique(self.units))

    @np.errstate(all="ignore")  # a step may overshoot
    def sums(
        self, coefficients: np.ndarray, scaling: Scaling, is_stratified: bool, is_robust: bool
    ) -> Sums:
        """If `is_stratified`, each stratum first fits its own intercepts."""
        size, each = coefficients.size, []
        scores = np.zeros((self.count if is_robust else 0, size))
        for stratum, basis, outputs in self._outputs(coefficients, scaling, is_stratified):
            inputs, outcomes = self.inputs[stratum.rows], self.outcomes[stratum.rows]
            if stratum.risk_sets:
                likelihood = PartialLikelihood.at(stratum.risk_sets, inputs, outputs)
                sums, own = likelihood.sums(), likelihood.scores() if is_robust else None
            else:
                outcomes = (outcomes - scaling.shift[-1]) / scaling.scale[-1]
                sums, own = glm_sums(
                    self.family, inputs, outcomes, outputs, is_stratified, is_robust
                )
            each.append(sums.in_basis(basis))
            if own is not None:
                scores[stratum.rows] = (own.reshape(-1, len(basis)) @ basis).reshape(-1, size)
        zero = Sums(0, 0 * coefficients, np.zeros((size, size)), np.zeros(len(coefficients)))
        total: Sums = functools.reduce(operator.add, each, zero)
        if is_robust and self.units is not None and size:
            scores = np.column_stack([np.bincount(self.units, own) for own in scores.T])
        return replace(total, spread=scores.T @ scores) if is_robust else total

    def trends(self, coefficients: np.ndarray, scaling: Scaling) -> np.ndarray:
        """Return Cox's `trends`, summed over the strata."""
        total = np.zeros((1 + 2 * coefficients.size, coefficients.size))
        for stratum, _, outputs in self._outputs(coefficients, scaling, True):
            assert stratum.risk_sets
            inputs = self.inputs[stratum.rows, 1:] / scaling.scale[:-1]
            total += PartialLikelihood.at(stratum.risk_sets, inputs, outputs).trends()
        return total

    def intercepts(self, slopes: np.ndarray) -> Intercepts:
        """Return the site's own, if it is one stratum, for slopes in the data's units."""
        outputs = (self.inputs[:, 1:] + self.strata[0].centres) @ slopes.T + self.offset
        return own_intercepts(self.family, outputs, self.outcomes)

    def _outputs(
        self, coefficients: np.ndarray, scaling: Scaling, is_stratified: bool
    ) -> Iterator[tuple[Stratum, np.ndarray, np.ndarray]]:
        for stratum in self.strata:
            if is_stratified and not stratum.is_informative:
                continue
            basis = scaling.basis(scaling.shift[:-1] if is_stratified else stratum.centres)
            outputs = self.inputs[stratum.rows] @ (basis @ coefficients.T)
            yield stratum, basis, outputs + self.offset[stratum.rows] / scaling.scale[-1]
