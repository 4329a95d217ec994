"""Ask the sites about the complete rows' variables, so that terms can be written for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conf.errors import BadInputError
from conf.validation import listed
from strategies.queries.regression.pooled import PooledSums
from strategies.queries.regression.rows import categorical, checked
from strategies.queries.regression.screening import Distribution, Kind, Kinds
from task.regression.expressions import Expression, applied
from task.regression.fit import Counts
from task.regression.model import Model, Named
from undrift.studies.backend import Sites

REACH, STEPS_PER_DEVIATION = 5, 20


def moments_of(sites: Sites, model: Model) -> tuple[np.ndarray, Counts]:
    found = sites.sum(PooledSums(model=model))
    flagged = zip([*checked(model), *model.strata], found["is_invalid"], strict=True)
    if names := [*dict.fromkeys(each.name for each, is_invalid in flagged if is_invalid)]:
        raise not_finite(names)
    return found["moments"], Counts(*map(round, found["counts"]))


def not_finite(names: Sequence[str]) -> BadInputError:
    return BadInputError(
        f"{listed(names)} is not a finite number in some rows, as the logarithm of 0 is not. "
        "Change the term, as to log(x + 1), or mark such cells as missing with task.harmonize"
    )


@dataclass(frozen=True)
class Screening:
    sites: Sites
    required: list[str]

    def kind(self, name: str, value: Expression) -> Kind:
        """A derived variable that too few people stand behind is refused before its kind shows."""
        if not value.is_plain(categorical(self.sites.signature)):
            self.sums(name, [value])
        return self.kinds([value])[0]

    def kinds(self, variables: list[Expression]) -> list[Kind]:
        found = self.sites.sum(Kinds(required=self.required, variables=variables))
        if not found["has_rows"]:
            raise BadInputError(f"no row has a value in all of {listed(self.required)}")
        return [Kind(*flags) for flags in (found["kinds"] > 0).tolist()]

    def sums(self, name: str, values: Sequence[Expression]) -> tuple[np.ndarray, int]:
        """Return the sums and the sums of squares, and the number of rows."""
        terms = [Named(name=name, value=value) for value in values]
        model = Model(family="linear", required=self.required, terms=terms)
        moments, counts = moments_of(self.sites, model)
        return moments, counts.rows

    def mean_and_deviation(self, name: str, value: Expression) -> tuple[float, float]:
        [[total], [squares]], rows = self.sums(name, [value])
        return total / rows, math.sqrt(max(0, squares - total**2 / rows) / max(1, rows - 1))

    def standardised(self, name: str, value: Expression) -> Expression:
        mean, deviation = self.mean_and_deviation(name, value)
        return applied("/", applied("-", value, mean), deviation or 1)

    def quantiles(self, name: str, value: Expression, shares: np.ndarray) -> list[float]:
        """They are rounded up to a power of ten that is under a twentieth of the deviation."""
        mean, deviation = self.mean_and_deviation(name, value)
        digits = -math.floor(math.log10((deviation or 1) / STEPS_PER_DEVIATION))
        ends = (np.array([-REACH, REACH]) * deviation + mean) * 10.0**digits
        grid = np.round(np.arange(math.floor(ends[0]), ends[1] + 1) / 10.0**digits, digits)
        # Rounding must not put a value that is on the grid above it.
        query = Distribution(
            required=self.required, variable=value, grid=grid + 10.0 ** (-digits - 6)
        )
        below = self.sites.sum(query)["below"]
        return [*grid[np.searchsorted(below, shares * below[-1])].tolist()]
