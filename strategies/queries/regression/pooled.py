"""The sums of all sites' rows, from which the pooled fit follows."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from conf.errors import BadInputError
from conf.validation import listed
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.exact_fit import PEOPLE_PER_TERM
from strategies.queries.regression.rows import Prepared, checked
from strategies.transport import fixed_point
from task.data.people import is_small
from task.files import Arrays
from task.regression.model import Model, Scaling
from task.regression.sums import Sums

NOBODY = 2.0**-11
"""The support of an empty term in a sum: small, not none, and under 1 from 2,000 sites."""


class PooledSums(Query):
    """They leave whole or not at all, and only masked from a site where any is thin."""

    is_whole: ClassVar[bool] = True
    support_ignores: ClassVar[Collection[str]] = (
        *("wanted", "coefficients", "scaling", "has_intercept", "is_stratified"),
    )

    model: Model
    wanted: Literal["moments", "derivatives", "spread", "trends"] = "moments"
    """`spread` is the derivatives, and what robust errors need."""
    coefficients: np.ndarray = Field(default_factory=lambda: np.zeros((0, 0)))
    scaling: np.ndarray = Field(default_factory=lambda: np.zeros((2, 0)))
    """The shifts and the scales."""
    has_intercept: bool = False
    is_stratified: bool = False

    def shapes(self) -> Shapes:
        model, size = self.model, self.coefficients.size
        if self.wanted == "moments":
            invalid = len(checked(model)) + len(model.strata)
            return {"moments": (2, len(model.measured)), "counts": 3, "is_invalid": invalid}
        if self.wanted == "trends":
            return {"trends": (1 + 2 * size, size)}
        outputs, terms = self.coefficients.shape
        return Sums.shapes(outputs, terms, self.wanted == "spread")

    def compute(self, site: Site) -> Mapping[str, Any]:
        rows = (prepared := Prepared.at(site, self.model)).rows
        if self.wanted == "moments":
            counts = [rows.count, rows.patients, len(rows.strata)]
            return {"moments": rows.moments, "counts": counts, "is_invalid": prepared.is_invalid}
        self._refuse_misfit()
        scaling = Scaling(self.scaling[0], self.scaling[1], self.has_intercept)
        if self.wanted == "trends":
            return {"trends": rows.trends(self.coefficients, scaling)}
        is_robust = self.wanted == "spread"
        return rows.sums(self.coefficients, scaling, self.is_stratified, is_robust).packed()

    def _refuse_misfit(self) -> None:
        model, terms = self.model, len(self.model.terms)
        shapes = (model.outputs, terms + self.has_intercept), (2, terms + 1)
        is_cox = model.family == "cox"
        is_sound = self.is_stratified if is_cox else self.wanted != "trends"
        if (
            not (model.outcomes and is_sound)
            or (self.coefficients.shape, self.scaling.shape) != shapes
        ):
            raise BadInputError("the coefficients do not fit the regression")

    def support_shapes(self) -> Shapes:
        return {"terms": len(checked(self.model)), "people": 1}

    def support(self, site: Site) -> Mapping[str, np.ndarray]:
        """In a sum over sites, a thin combination of two terms is no longer any one site's."""
        support = Prepared.at(site, self.model).support
        is_blamed = site.is_masked or is_small(support.alone, site.min_rows).any()
        terms = support.alone if is_blamed else support.least
        if site.is_masked:
            terms = np.where(support.is_empty, NOBODY, terms)
        return {"terms": terms, "people": np.array([support.people])}

    def needs_masking(self, site: Site) -> bool:
        support = Prepared.at(site, self.model).support
        return support.is_crowded or bool(is_small(support.least, site.min_rows).any())

    def refusal(self, thin: Arrays) -> str:
        if "terms" in thin:
            named = checked(self.model)
            names = dict.fromkeys(named[place].name for place in np.flatnonzero(thin["terms"]))
            return (
                f"too few people stand behind these terms, alone or in pairs: {listed([*names])}. "
                "Leave such a term out, or join categories with a condition, as in I(x != 'a')"
            )
        count = len(self.model.terms) + 1
        return f"an exact fit of {count} terms needs {PEOPLE_PER_TERM} people for each"

    def describe(self) -> str:
        return f"the regression on {listed([term.name for term in self.model.terms], 5)}"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.SQUARES if name == "moments" else fixed_point.USUAL
