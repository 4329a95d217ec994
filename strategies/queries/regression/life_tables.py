"""The events and the censored in each step of a grid of times, for Kaplan-Meier curves."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from conf.schema import Positive
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.regression.rows import table_at
from task.regression.expressions import Expression
from task.regression.life_table import Intervals, coarsened, halfway, support_of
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
    """For a sum over sites, whose steps the server joins by the support that comes with them.

    A group's `events` are withheld if too few people at all sites have one, and its
    `censored` if too few are in it. Each has a row of counts and a row of their support. A third
    row of `events` is what their order within a step adds to `Intervals.exposed`.
    """

    independent: ClassVar[Collection[str]] = ("events", "censored")

    def shapes(self) -> Shapes:
        groups, size = len(self.groups), self.steps + 1
        return {"events": (groups, 3, size), "censored": (groups, 2, size)}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        events, censored = [], []
        for table, support in self._tables(site):
            events.append([table.events, support[0], table.exposed - halfway(*table[:2])])
            censored.append([table.censored, support[1]])
        return {"events": np.array(events), "censored": np.array(censored)}

    def support_shapes(self) -> Shapes:
        return dict.fromkeys(self.shapes(), (len(self.groups), 1, 1))

    def support(self, site: Site) -> Mapping[str, np.ndarray]:
        each = np.array([support.sum(1) for _, support in self._tables(site)]) * site.min_rows
        events, censored = np.round(each).T[..., None, None]
        # A few censored among many with the event still count, or the curve would be wrong.
        return {"events": events, "censored": events + censored}

    def needs_masking(self, site: Site) -> bool:
        return True
