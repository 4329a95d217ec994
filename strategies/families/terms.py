"""A linear model as a statistician writes it: named terms, reference categories, and intervals."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from strategies.base.plan import Plan
from task.cells import Table
from task.data.features import scaling
from task.data.signature import Column
from task.files import State
from task.objectives.capabilities import Likelihood

COLLINEAR = 1e-11
"""The share of a term's squares that earlier terms leave unexplained, when float32 rounds them."""
LEVEL = 0.95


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
        self._terms = [_Term("(intercept)", {-1: 1})] * has_bias
        self._terms += _terms_of(columns, is_scaled, self._rows)
        self.names, self._width = [term.name for term in self._terms], width
        self.features = [name for column in columns for name in _features_of(column)]
        """The names of the model's inputs, among which every category has its own."""

    @functools.cached_property
    def to_model(self) -> Tensor:
        """From terms to the model's features and bias."""
        matrix = np.zeros((self._width + 1, len(self._terms)))
        for place, term in enumerate(self._terms):
            matrix[list(term.features), place] = list(term.features.values())
        return torch.from_numpy(matrix)

    @functools.cached_property
    def _to_units(self) -> Tensor:
        matrix = np.diag([1 / term.scale for term in self._terms])
        matrix[0] -= [self._has_bias * term.shift / term.scale for term in self._terms]
        return torch.from_numpy(matrix)

    @functools.cached_property
    def stiffness(self) -> Tensor:
        """The penalty's matrix. Of three or more classes, none is special for being the first."""
        count = len(self.outcomes)
        across = np.eye(count) - (self._has_reference and count > 1) / (count + 1)
        within = np.arange(len(self._terms)) >= self._has_bias
        return torch.from_numpy(np.kron(across, np.diag(within)))

    def independent(self, products: Tensor, is_penalised: bool) -> np.ndarray:
        """Return which terms the earlier ones do not make up, given the sums of their products."""
        factor, is_kept = torch.zeros_like(products), np.zeros(len(products), bool)
        # A loss such as Cox's ignores a constant, whose products are then only rounding.
        least = self._rows if products[0, 0] < COLLINEAR * self._rows else 0
        for n, term in enumerate(self._terms):
            left = products[:, n] - factor[:, :n] @ factor[n, :n]
            size = max(least, float(products[0, 0] if term.is_gap else products[n, n]))
            if left[n] > COLLINEAR * size:
                factor[:, n], is_kept[n] = left / left[n].sqrt(), True
            elif is_penalised:
                is_kept[n] = products[n, n] > COLLINEAR * size
        return is_kept

    def aliased(self, is_fitted: np.ndarray) -> list[str]:
        pairs = zip(self._terms, is_fitted, strict=True)
        return [term.name for term, is_in in pairs if not (is_in or term.is_gap)]

    def variances(self, covariance: Tensor) -> np.ndarray:
        count, units = len(self.outcomes), self._to_units
        blocks = covariance.view(count, len(units), count, len(units))
        return np.array([(units @ blocks[n, :, n] * units).sum(1).numpy() for n in range(count)])

    def table(self, fit: State, penalty: float, has_ended: bool) -> Table:
        """Wald intervals, from the Student t where the noise is estimated or rows are grouped."""
        from scipy import stats  # slow to import

        model, is_fitted = self._likelihood, fit["is_fitted"]
        scale = np.reshape(model.scale, (-1, 1))
        values = (torch.tensor(fit["coefficients"]) @ self._to_units.T).numpy() * scale
        values[:, 0] += np.multiply(model.shift, self._has_bias)
        errors, law = np.sqrt(fit["variances"]) * scale, stats.norm
        if is_clustered := "cluster_variances" in fit:
            freedom = units - 1 if (units := float(fit["units"])) > 1 else np.nan
            errors = np.sqrt(fit["cluster_variances"].clip(0) * units / freedom) * scale
            law = stats.t(freedom)
        elif model.has_noise:
            freedom = self._rows - is_fitted.sum() if self._rows > is_fitted.sum() else np.nan
            errors, law = errors * np.sqrt(fit["squares"][:, None] / freedom), stats.t(freedom)
        caveats = {
            "not converged": not has_ended,
            "no interval under class weights": self._is_weighted,
            "no interval, since the loss may not be a likelihood": not self._has_likelihood,
        }
        values[~is_fitted | fit["is_separated"]] = np.nan
        errors[np.isnan(values) | any(caveats.values())] = np.nan
        reach = law.ppf((1 + LEVEL) / 2) * errors
        with np.errstate(all="ignore"):
            numbers = {"coefficient": values, "std_error": errors}
            numbers |= {"low": values - reach, "high": values + reach}
            numbers["p_value"] = 2 * law.sf(np.abs(values / errors))
            for ending, name in (("", "coefficient"), ("_low", "low"), ("_high", "high")):
                numbers |= {model.ratio + ending: np.exp(numbers[name])} if model.ratio else {}
        facts = {"penalised": penalty, "cluster-robust": is_clustered, **caveats}
        remarks = [text for text, holds in facts.items() if holds]
        places = [
            (o, t) for o, t in np.ndindex(values.shape) if is_fitted[t] or not self._terms[t].is_gap
        ]

        def note(outcome: int, term: int) -> str:
            if not is_fitted[term]:
                return "left out: constant, or collinear with earlier terms"
            apart = ["separated: no finite estimate"] if fit["is_separated"][outcome, term] else []
            return "; ".join(filter(None, [*apart, self._terms[term].note, *remarks]))

        return {
            "outcome": [self.outcomes[outcome] for outcome, _ in places],
            "term": [self.names[term] for _, term in places],
            **{name: [float(array[p]) for p in places] for name, array in numbers.items()},
            "note": [note(*place) for place in places],
        }


def _features_of(column: Column) -> list[str]:
    title, categories = column.title or column.name, column.categories
    names = [title] if categories is None else [f"{title}={name}" for name in categories]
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
    title, [first, *others] = column.title or column.name, column.categories or []
    note, end = f"against {title}={first}", start + column.width
    is_mixed = gaps > 0 and any(column.mix) and not column.has_indicator
    for place, (name, share) in enumerate(zip(others, column.mix[1:], strict=True), start + 1):
        features = {place: 1.0} | ({end - 1: -share} if column.has_indicator else {})
        taken = f"; {gaps:,} missing, taken as {share:.4g}" * is_mixed
        yield _Term(f"{title}={name}", features, note=note + taken)
    none = dict.fromkeys(range(start, end), -1.0) | {-1: 1.0}  # which only format 2 makes 1
    features = {end - 1: 1.0} if column.has_indicator else none
    yield _Term(f"{title} missing", features, note=note, is_gap=True)
