"""A linear model as a statistician writes it: named terms, reference categories, and intervals."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from strategies.base.plan import Plan
from task.cells import Table
from task.data.features import scaling
from task.data.signature import Column
from task.files import State
from task.objectives.capabilities import Likelihood
from task.regression.solver import COLLINEAR, across_outcomes, independent
from task.regression.wald import ALIASED, SEPARATED, wald_table, warn_of_unfitted


@dataclass(frozen=True)
class _Term:
    name: str
    features: dict[int, float]
    """The sum of the model's features that it is. The last, -1, is the bias."""
    shift: float = 0.0
    scale: float = 1.0
    note: str = ""
    is_gap: bool = False
    """Whether it marks missing cells, of which there may be none."""


class Terms:
    """Coefficients have a row for each outcome, and a column for each term."""

    def __init__(self, plan: Plan, width: int, has_bias: bool) -> None:
        objective, self._has_bias, self._rows = plan.objective, has_bias, sum(plan.rows.values())
        self._is_weighted = plan.config.local.class_weights != "none"
        self._has_likelihood = objective.offers("likelihood")
        self._likelihood = (
            objective.likelihood()
            if self._has_likelihood
            else Likelihood([f"output_{n}" for n in range(objective.outputs)])
        )
        self.outcomes = self._likelihood.outcomes
        self._has_reference = len(self.outcomes) < objective.outputs
        columns = plan.signature.columns if plan.signature else []
        if sum(column.width for column in columns) != width:
            columns = [Column(name=f"feature {n}") for n in range(width)]
        is_scaled = getattr(plan.config.task, "standardize", False)
        self._sites = len(plan.active) if plan.config.site_effect == "intercept" else 0
        note = "each site has its own" if self._sites else ""
        self._terms = [_Term("(intercept)", {-1: 1}, note=note)] if has_bias else []
        self._terms += _terms_of(columns, is_scaled, self._rows)
        self.names, self._width = [term.name for term in self._terms], width
        self.features = [name for column in columns for name in _features_of(column)]
        """The names of the model's inputs, among which every category has its own."""

    @functools.cached_property
    def to_model(self) -> np.ndarray:
        """From terms to the model's features and bias."""
        matrix = np.zeros((self._width + 1, len(self._terms)))
        for place, term in enumerate(self._terms):
            matrix[list(term.features), place] = list(term.features.values())
        return matrix

    @functools.cached_property
    def to_units(self) -> np.ndarray:
        matrix = np.diag([1 / term.scale for term in self._terms])
        if self._has_bias:
            matrix[0] -= [term.shift / term.scale for term in self._terms]
        return matrix

    @functools.cached_property
    def stiffness(self) -> np.ndarray:
        """The penalty's matrix."""
        within = np.arange(len(self._terms)) >= self._has_bias
        return np.kron(across_outcomes(len(self.outcomes), self._has_reference), np.diag(within))

    def independent(self, products: np.ndarray, is_penalised: bool) -> np.ndarray:
        """Return which terms the earlier ones do not make up, given the sums of their products."""
        sizes = np.where([t.is_gap for t in self._terms], products[0, 0], products.diagonal())
        # Cox's loss ignores a constant, as do sites' intercepts. Its products are only rounding.
        least = self._rows if products[0, 0] < COLLINEAR * self._rows else 0
        return independent(products, sizes.clip(least), is_penalised)

    def table(self, fit: State, remarks: Mapping[str, bool], has_ended: bool) -> Table:
        """Wald intervals, from the Student t where the noise is estimated or rows are grouped."""
        model, is_fitted, is_separated = self._likelihood, fit["is_fitted"], fit["is_separated"]
        scale = np.reshape(model.scale, (-1, 1))
        values = fit["coefficients"] @ self.to_units.T * scale
        if self._has_bias:
            values[:, 0] += model.shift
        errors, freedom = np.sqrt(fit["variances"]) * scale, np.inf
        if is_clustered := "cluster_variances" in fit:
            freedom = units - 1 if (units := float(fit["units"])) > 1 else np.nan
            errors = np.sqrt(fit["cluster_variances"].clip(0) * units / freedom) * scale
        elif model.has_noise:
            used = is_fitted.sum() + (self._sites - is_fitted[0] if self._sites else 0)
            freedom = spare if (spare := fit.get("rows", self._rows) - used) > 0 else np.nan
            errors = errors * np.sqrt(fit["squares"][:, None] / freedom)
        caveats = {
            "not converged": not has_ended,
            "no interval under class weights": self._is_weighted,
            "no interval, since the loss may not be a likelihood": not self._has_likelihood,
        }
        values[~is_fitted | is_separated] = np.nan
        errors[np.isnan(values) | any(caveats.values())] = np.nan
        facts = {**remarks, "cluster-robust": is_clustered, **caveats}
        shown = [n for n, term in enumerate(self._terms) if is_fitted[n] or not term.is_gap]
        aliased = [n for n in shown if not is_fitted[n] and (n or not self._sites)]
        separated = np.flatnonzero(is_separated.any(0))
        warn_of_unfitted([self.names[n] for n in aliased], [self.names[n] for n in separated])

        def note(outcome: int, place: int) -> str:
            if (term := shown[place]) in aliased:
                return ALIASED
            own = self._terms[term].note
            if "taken as" in own and fit.get("rows", 0) > self._rows:
                own += " (counting training rows)"
            notes = [SEPARATED if is_separated[outcome, term] else "", own]
            return "; ".join(filter(None, [*notes, *(text for text in facts if facts[text])]))

        names, numbers = [self.names[n] for n in shown], (values[:, shown], errors[:, shown])
        return wald_table(self.outcomes, names, *numbers, freedom, model.ratio, note)


def _features_of(column: Column) -> list[str]:
    title = column.title or column.name
    names = [title] if column.categories is None else [f"{title}={name}" for name in column.shown]
    return [*names, f"{title} missing"] if column.has_indicator else names


def _terms_of(columns: list[Column], is_scaled: bool, rows: int) -> Iterator[_Term]:
    start = 0
    for column, shift, scale in zip(columns, *scaling(columns, is_scaled), strict=True):
        title, gaps = column.title or column.name, rows - column.count if column.count else 0
        if column.categories is None:
            note = f"{gaps:,} missing, taken as {column.mean:.4g}" if gaps > 0 else ""
            yield _Term(title, {start: 1}, shift, scale, note)
            if column.has_indicator:
                yield _Term(f"{title} missing", {start + 1: 1}, is_gap=True)
        elif column.categories:
            yield from _category_terms(column, start, gaps)
        start += column.width


def _category_terms(column: Column, start: int, gaps: int) -> Iterator[_Term]:
    """With an indicator, a missing cell is a category of its own, with no share in the others."""
    title, [first, *others] = column.title or column.name, column.shown
    note, end = f"against {title}={first}", start + column.width
    is_mixed = gaps > 0 and any(column.mix) and not column.has_indicator
    for place, (name, share) in enumerate(zip(others, column.mix[1:], strict=True), start + 1):
        features = {place: 1.0} | ({end - 1: -share} if column.has_indicator else {})
        taken = f"; {gaps:,} missing, taken as {share:.4g}" if is_mixed else ""
        yield _Term(f"{title}={name}", features, note=note + taken)
    none = dict.fromkeys(range(start, end), -1.0) | {-1: 1.0}  # which only format 2 makes 1
    features = {end - 1: 1.0} if column.has_indicator else none
    yield _Term(f"{title} missing", features, note=note, is_gap=True)
