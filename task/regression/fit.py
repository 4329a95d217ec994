"""Fit a model from its sums, whether those are all sites' or one site's own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from task.regression.families import Family
from task.regression.model import Scaling
from task.regression.solver import Solver, across_outcomes, independent
from task.regression.sums import Sums

LEAST_CURVATURE = 1e-3
"""For each row. A standardised term with far less than this has only rounding."""
INVOLVED = 1e-6


@dataclass(frozen=True)
class Counts:
    rows: int
    patients: int
    intercepts: int
    """The sites, or the strata, that have their own."""


@dataclass(frozen=True)
class Fit:
    """Arrays have a row for each outcome and a column for each term."""

    standardised: np.ndarray
    values: np.ndarray
    """In the data's units. A separating term has wherever it had got to."""
    covariance: np.ndarray
    """Of the `values`."""
    inverse: np.ndarray
    """Of the Hessian, in the standardised terms."""
    freedom: float
    """Of Student's t for its intervals. Infinite for the normal law."""
    is_fitted: np.ndarray
    is_separated: np.ndarray
    is_confounded: np.ndarray
    """The terms that make up one which is not fitted, and so take its effect too."""

    @property
    def has_estimate(self) -> np.ndarray:
        return np.asarray(self.is_fitted & ~self.is_separated)

    @property
    def errors(self) -> np.ndarray:
        errors = np.sqrt(self.covariance.diagonal().clip(0)).reshape(self.values.shape)
        return np.where(self.has_estimate, errors, np.nan)


def fit(
    family: Family,
    sums_at: Callable[[np.ndarray, bool], Sums],
    start: np.ndarray,
    scaling: Scaling,
    counts: Counts,
    is_robust: bool,
    penalty: float = 0,
) -> Fit:
    """`sums_at` takes the coefficients, and whether the sums must have their `spread`."""
    outputs, terms = start.shape
    if not terms:  # but for the sites' own intercepts
        nothing, flags = np.zeros((0, 0)), np.zeros(0, bool)
        return Fit(start, start, nothing, nothing, np.inf, flags, start > 0, flags)
    within = np.diag(np.arange(terms) >= scaling.has_intercept)
    ridge = penalty * np.kron(across_outcomes(outputs, True), within) if penalty else None
    solver = Solver(lambda tried: sums_at(tried, False), scaling.to_units, ridge, {})
    products = (sums := solver.sums_at(start)).hessian.reshape(outputs, terms, outputs, terms)
    products = np.einsum("aiaj->ij", products)
    sizes = products.diagonal().clip(LEAST_CURVATURE * counts.rows)
    solver.state["is_fitted"] = is_fitted = independent(products, sizes, bool(penalty))
    sums = solver.solve(start, sums)
    found, inverse = solver.state["coefficients"], solver.covariance(sums)

    spare = counts.rows - (is_fitted.sum() + counts.intercepts) * outputs
    spare = spare if spare > 0 else np.nan
    covariance, freedom = inverse, np.inf
    if family == "linear":
        covariance, freedom = inverse * sums.squares[0] / spare, spare
    if is_robust:
        covariance = inverse @ sums_at(found, True).spread @ inverse
    if is_robust and family != "cox":  # whose sandwich is left as it is, by R and lifelines too
        others = counts.patients - 1 or np.nan
        covariance = covariance * counts.patients / others * (counts.rows - 1) / spare
        freedom = others if counts.patients < counts.rows else freedom
    units, values = np.kron(np.eye(outputs), scaling.to_units), found @ scaling.to_units.T
    if scaling.has_intercept:
        values[:, 0] += scaling.shift[-1]
    is_confounded = np.zeros(terms, bool)
    if not penalty:
        kept = products[is_fitted]
        weights = np.linalg.solve(kept[:, is_fitted], kept[:, ~is_fitted])
        is_confounded[is_fitted] = (np.abs(weights) > INVOLVED).any(1)
    covariance, is_separated = units @ covariance @ units.T, solver.state["is_separated"]
    return Fit(found, values, covariance, inverse, freedom, is_fitted, is_separated, is_confounded)
