"""The pooled fit, its table, and its tests."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from conf.errors import BadInputError
from strategies.queries.regression.pooled import PooledSums
from task.cells import Table
from task.files import Arrays
from task.regression.fit import Counts, Fit, fit
from task.regression.model import Model, Scaling
from task.regression.sums import Sums
from task.regression.wald import ALIASED, SEPARATED, wald_table, warn_of_unfitted
from undrift.studies.backend import Sites
from undrift.studies.regress.screening import moments_of
from undrift.studies.regress.settings import Options
from undrift.studies.regress.terms import Design

INTERCEPT = "(intercept)"
RATIOS = {"logistic": "odds_ratio", "linear": "", "poisson": "rate_ratio", "cox": "hazard_ratio"}


@dataclass(frozen=True)
class PooledFit:
    sites: Sites
    design: Design
    moments: np.ndarray
    counts: Counts
    scaling: Scaling
    is_robust: bool
    penalty: float
    fit: Fit

    @classmethod
    def of(cls, sites: Sites, design: Design, options: Options, is_stratified: bool) -> Self:
        model = design.model
        moments, counts = moments_of(sites, model)
        _refuse_constant(model, moments, counts.rows)
        counts = Counts(counts.rows, counts.patients, counts.intercepts if is_stratified else 0)
        has_intercept = design.variables.formula.has_intercept and not is_stratified
        scaling = Scaling.of(model, moments, counts.rows, has_intercept, is_stratified)
        is_robust = counts.patients < counts.rows if options.robust is None else options.robust

        def sums_at(coefficients: np.ndarray, has_spread: bool) -> Sums:
            wanted = "spread" if has_spread else "derivatives"
            return Sums.unpacked(_ask(sites, model, wanted, coefficients, scaling, is_stratified))

        start = np.zeros((model.outputs, len(model.terms) + has_intercept))
        if has_intercept and model.family == "poisson":
            total, *offsets = moments[0, len(model.terms) :] / counts.rows
            start[0, 0] = np.log(total) - sum(offsets)
        found = fit(model.family, sums_at, start, scaling, counts, is_robust, options.penalty)
        return cls(sites, design, moments, counts, scaling, is_robust, options.penalty, found)

    @property
    def slopes(self) -> slice:
        """Where the terms are, among the coefficients."""
        return slice(int(self.scaling.has_intercept), None)

    @property
    def errors(self) -> str:
        if not self.is_robust:
            return "model-based"
        return "cluster-robust" if self.counts.patients < self.counts.rows else "robust"

    def table(self) -> Table:
        fit, terms = self.fit, self.design.terms
        first = [INTERCEPT] if self.scaling.has_intercept else []
        names, notes = (
            [*first, *(t.name for t in terms)],
            ["" for _ in first] + [t.note for t in terms],
        )
        remarks = ["penalised" if self.penalty else "", self.errors if self.is_robust else ""]
        aliased, separated = np.flatnonzero(~fit.is_fitted), np.flatnonzero(fit.is_separated.any(0))
        warn_of_unfitted([names[n] for n in aliased], [names[n] for n in separated])

        def note(outcome: int, term: int) -> str:
            if not fit.is_fitted[term]:
                return ALIASED
            own = [SEPARATED if fit.is_separated[outcome, term] else "", notes[term], *remarks]
            return "; ".join(filter(None, own))

        values, outcome = np.where(fit.has_estimate, fit.values, np.nan), self.design.outcome
        return wald_table(
            outcome.names, names, values, fit.errors, fit.freedom, RATIOS[outcome.family], note
        )

    def joint_tests(self) -> list[dict[str, Any]]:
        """Wald's, that a term of the formula has no effect, where it has several coefficients."""
        fit, tests = self.fit, []
        for group, is_in in self._groups().items():
            is_used = (is_in & fit.has_estimate).ravel()
            if is_used.sum() < 2 or (is_in & fit.is_separated).any():
                continue
            scores = fit.values.ravel()[is_used] / (errors := fit.errors.ravel()[is_used])
            correlation = fit.covariance[np.ix_(is_used, is_used)] / np.outer(errors, errors)
            tests += _test(group, scores, correlation, fit.freedom)
        return tests

    def hazard_tests(self) -> list[dict[str, Any]]:
        """The score tests that each term's hazard ratio has no trend in time, and that none has."""
        fit, size = self.fit, self.fit.values.size
        if self.penalty or not fit.has_estimate.any():
            return []
        found = _ask(self.sites, self.design.model, "trends", fit.standardised, self.scaling, True)
        [scores], mixed, own = np.split(found["trends"], [1, 1 + size])
        variance, tests = own - mixed @ fit.inverse @ mixed, []
        for group, is_in in (self._groups() | {"(all terms)": np.ones(size, bool)}).items():
            is_used = is_in & fit.has_estimate[0] & (variance.diagonal() > 1e-9)
            tests += _test(group, scores[is_used], variance[np.ix_(is_used, is_used)], np.inf)
        return tests

    def _groups(self) -> dict[str, np.ndarray]:
        groups = [""] if self.scaling.has_intercept else []
        groups += [term.group for term in self.design.terms]
        return {name: np.array(groups) == name for name in dict.fromkeys(groups) if name}


def _ask(
    sites: Sites,
    model: Model,
    wanted: Any,
    coefficients: np.ndarray,
    scaling: Scaling,
    is_stratified: bool,
) -> Arrays:
    query = PooledSums(
        model=model,
        wanted=wanted,
        coefficients=coefficients,
        scaling=np.array([scaling.shift, scaling.scale]),
        has_intercept=scaling.has_intercept,
        is_stratified=is_stratified,
    )
    return sites.sum(query)


def _test(
    name: str, values: np.ndarray, variance: np.ndarray, freedom: float
) -> list[dict[str, Any]]:
    """Return no test where the variance is singular, as with fewer patients than terms."""
    count = len(values)
    if not count or not np.isfinite(variance).all() or np.linalg.matrix_rank(variance) < count:
        return []
    squared = float(values @ np.linalg.solve(variance, values))
    p_value = special.chdtrc(count, squared)
    if np.isfinite(freedom):
        p_value = special.fdtrc(count, freedom, squared / count)
    return [{"term": name, "chi_squared": squared, "freedom": count, "p_value": float(p_value)}]


def _refuse_constant(model: Model, moments: np.ndarray, rows: int) -> None:
    name, total = model.outcomes[0].name, moments[0, len(model.terms)]
    if model.family != "linear" and not total:
        raise BadInputError(f"no complete row has the outcome {name}, so there is nothing to fit")
    if model.family == "logistic" and total == rows:
        raise BadInputError(
            f"every complete row has the outcome {name}, so there is nothing to fit"
        )
