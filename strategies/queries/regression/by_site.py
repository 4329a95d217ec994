"""What each site tells of its own rows: who is left out, and its own estimates."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from conf.errors import BadInputError, RunFailedError
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.regression.rows import Prepared, checked
from task.regression.fit import Counts, fit
from task.regression.model import Model, Scaling, SiteRows

STEEP = 3
"""Pooled coefficients above this, for each deviation of a term, are no good place to start."""


class Inclusion(Query):
    """The rows that are fitted, the empty cells of each required column, and the events."""

    independent: ClassVar[Collection[str]] = ("missing", "events")

    model: Model

    def shapes(self) -> Shapes:
        return {"fitted": (), "fits_most": (), "missing": len(self.model.required), "events": ()}

    def compute(self, site: Site) -> Mapping[str, Any]:
        prepared, model = Prepared.at(site, self.model), self.model
        events = prepared.rows.moments[0, len(model.terms)] if model.has_events else 0
        counts = {"fitted": prepared.rows.count, "missing": prepared.missing[0, 1:]}
        return counts | {
            "fits_most": prepared.rows.count > prepared.missing[0, 0],
            "events": events,
        }

    def support(self, site: Site) -> Mapping[str, Any]:
        prepared = Prepared.at(site, self.model)
        people, [left_out, *missing] = prepared.support.people, prepared.missing[1]
        fitted = min(people, left_out or people)  # all know how many rows it has
        events = _outcome_support(prepared, self.model)
        return {"fitted": fitted, "missing": missing, "events": events}

    def describe(self) -> str:
        return "the numbers of rows that a regression fits and leaves out"


class OwnEstimates(Query):
    """A site fits the model to its own rows. A term that it cannot estimate has an error of 0."""

    independent: ClassVar[Collection[str]] = ("values", "errors", "intercepts")

    model: Model
    has_intercept: bool
    is_robust: bool
    slopes: np.ndarray
    """The pooled fit's. The site tells its intercepts for those, and last whether it has any."""

    def shapes(self) -> Shapes:
        shape = self.model.outputs, len(self.model.terms)
        return {"values": shape, "errors": shape, "intercepts": shape[0] + 1}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        model, rows = self.model, Prepared.at(site, self.model).rows
        if not model.outcomes or self.slopes.shape != (model.outputs, len(model.terms)):
            raise BadInputError("the coefficients do not fit the regression")
        answer = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        if not any(stratum.is_informative for stratum in rows.strata):
            return answer
        with contextlib.suppress(RunFailedError):  # its rows alone have no single fit
            answer |= self._fitted(rows)
        if model.family != "cox" and not model.strata:
            with np.errstate(all="ignore"):
                if (own := rows.intercepts(self.slopes)).are_finite:
                    answer["intercepts"] = np.append(own.values, 1)
        return answer

    def _fitted(self, rows: SiteRows) -> dict[str, np.ndarray]:
        model = self.model
        is_stratified = self.has_intercept or model.family == "cox"
        scaling = Scaling.of(model, rows.moments, rows.count, False, is_stratified)
        start = self.slopes * scaling.scale[:-1] / scaling.scale[-1]
        found = fit(
            model.family,
            lambda tried, is_robust: rows.sums(tried, scaling, is_stratified, is_robust),
            start if (np.abs(start) < STEEP).all() else np.zeros_like(start),
            scaling,
            Counts(rows.count, rows.patients, len(rows.strata) if is_stratified else 0),
            self.is_robust,
        )
        is_known = np.isfinite(found.errors) & ~found.is_confounded
        both = {"values": found.values, "errors": found.errors}
        return {name: np.where(is_known, array, 0) for name, array in both.items()}

    def support(self, site: Site) -> Mapping[str, Any]:
        """An estimate rests on its term, on its reference, and on each of those by outcome."""
        model, prepared = self.model, Prepared.at(site, self.model)
        support, named = prepared.support, checked(model)
        each = np.minimum(
            np.where(support.alone, support.alone, support.people), support.by_outcome
        )
        hidden = [(n, named[n].value.columns()) for n in range(len(model.measured), len(named))]
        whole = _outcome_support(prepared, model)
        whole = min(whole, 1) if support.is_crowded else whole
        terms = [
            min(
                whole, each[place], *(each[n] for n, used in hidden if used <= term.value.columns())
            )
            for place, term in enumerate(model.terms)
        ]
        return {"values": terms, "errors": terms, "intercepts": whole}

    def describe(self) -> str:
        return "its own estimates of a regression's coefficients"


def _outcome_support(prepared: Prepared, model: Model) -> int:
    """Return the people in the smallest class, or with an event or without."""
    support, named = prepared.support, checked(model)
    used = {name for outcome in model.outcomes for name in outcome.value.columns()}
    own = [n for n in range(len(model.terms), len(named)) if named[n].value.columns() <= used]
    return int(min([support.people, *filter(None, support.alone[own])]))
