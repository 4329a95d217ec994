"""How many of a column's values lie beyond given points, from which its quantiles follow."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.columns import Columns
from strategies.transport import fixed_point
from task.files import Arrays


class Ranks(Query):
    """It is only ever masked, since one site's counts at close points would tell its values."""

    independent: ClassVar = ("rows",)

    numbers: list[str]
    points: np.ndarray
    """A row for each of the `numbers`."""
    is_upper: np.ndarray
    """For each point: whether the values above it count, and not the rest. So a thin tail is a
    small count, which is withheld."""

    def shapes(self) -> Shapes:
        return {"rows": self.points.shape}

    def compute(self, site: Site) -> Arrays:
        rows = np.zeros(self.points.shape)
        for cell, is_counted in self._tails(Columns.at(site)):
            rows[cell] = is_counted.sum()
        return {"rows": rows}

    def support(self, site: Site) -> Arrays:
        people, columns = np.zeros(self.points.shape), Columns.at(site)
        for cell, is_counted in self._tails(columns):
            people[cell] = columns.people(is_counted)
        return {"rows": people}

    def _tails(self, columns: Columns) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        places = {name: place for place, name in enumerate(self.numbers)}
        for name, heading, values in columns:
            if (row := places.get(name)) is not None and heading.categories is None:
                for place, point in enumerate(self.points[row]):
                    is_upper = self.is_upper[row, place]
                    yield (row, place), values > point if is_upper else values <= point

    def form(self, egress: Egress, is_real: bool) -> Form:
        return Form.MASKED if egress.sums else Form.WITHHELD

    def describe(self) -> str:
        return "counts for the quartiles of all sites together"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.COUNTS
