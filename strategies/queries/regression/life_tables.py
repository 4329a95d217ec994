"""The events and the censored in each step of a grid of times, for Kaplan-Meier curves."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from conf.schema import Positive
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.regression.rows import table_at
from task.regression.expressions import Expression
from task.regression.life_table import Intervals, coarsened, support_of
from task.regression.model import complete_rows, values_of

MOST_STEPS = 100


class _LifeTables(Query):
    required: list[str]
    event: Expression
    time: Expression
    groups: list[Expression]
    """Whether a row is in each group."""
    step: Positive
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)]

    @property
    def grid(self) -> np.ndarray:
        return np.array([float(f"{self.step * (n + 1):.12g}") for n in range(self.steps)])

    def _tables(self, site: Site) -> Iterator[tuple[Intervals, np.ndarray]]:
        table = table_at(site)
        rows = complete_rows(table.__getitem__, len(table), self.required)
        events, times, *groups = values_of(
            [self.event, self.time, *self.groups], table.__getitem__, rows
        ).T
        for is_in in (group == 1 for group in groups):
            persons = None if table.persons is None else table.persons[rows[is_in]]
            own = times[is_in], (events[is_in] == 1).astype(np.float64)
            yield (
                Intervals.of(*own, self.grid),
                support_of(*own, persons, self.grid) / site.min_rows,
            )

    def describe(self) -> str:
        return "the life table"


class CoarseLifeTables(_LifeTables):
    """The site joins steps until it may tell each count."""

    def shapes(self) -> Shapes:
        return {"tables": (len(self.groups), 4, self.steps + 1)}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        return {"tables": np.array([coarsened(*each) for each in self._tables(site)])}


class FineLifeTables(_LifeTables):
    """For a sum over sites, whose steps the server joins by the `support` that comes with them."""

    is_whole: ClassVar[bool] = True

    def shapes(self) -> Shapes:
        size = self.steps + 1
        return {"tables": (len(self.groups), 3, size), "support": (len(self.groups), 2, size)}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        tables, support = zip(*self._tables(site), strict=True)
        return {"tables": np.array(tables), "support": np.array(support)}

    def needs_masking(self, site: Site) -> bool:
        return True
