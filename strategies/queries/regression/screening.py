"""What the server must know of a formula's variables before it can write the terms."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strategies.queries.base import Query, Shapes, Site
from strategies.queries.regression.rows import categorical, table_at
from strategies.transport import fixed_point
from task.data.people import count_people, smoothed
from task.regression.expressions import Expression
from task.regression.model import complete_rows, values_of


class Kind(NamedTuple):
    """Whether a variable is so in any row. A derived condition needs `min_rows` people."""

    nonzero: bool
    negative: bool
    fractional: bool
    above_one: bool
    not_one_or_two: bool
    invalid: bool


class _OfCompleteRows(Query):
    required: list[str]

    def _values(
        self, site: Site, expressions: list[Expression]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        table = table_at(site)
        rows = complete_rows(table.__getitem__, len(table), self.required)
        persons = None if table.persons is None else table.persons[rows]
        return values_of(expressions, table.__getitem__, rows), persons


class Kinds(_OfCompleteRows):
    variables: list[Expression]

    def shapes(self) -> Shapes:
        return {"kinds": (len(self.variables), len(Kind._fields)), "has_rows": ()}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        table, persons = self._values(site, self.variables)
        tests = table != 0, table < 0, table % 1 > 0, table > 1, ~np.isin(table, (1, 2))
        flags = np.array([*tests, np.isnan(table)])
        kinds, plain = np.asarray(flags.any(1)), categorical(site.signature)
        for place, variable in enumerate(self.variables):
            if variable.is_condition and not variable.is_plain(plain):
                people = [count_people(persons, rows) for rows in flags[..., place]]
                kinds[:, place] = np.array(people) >= site.min_rows
        return {"kinds": kinds.T, "has_rows": np.array(len(table) > 0)}

    def describe(self) -> str:
        return "whether a regression's variables are flags, counts or measurements"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.COUNTS


class Distribution(_OfCompleteRows):
    """The rows at or below each of a grid of values. Neighbours are first spread out in groups of
    `min_rows` people, so that the counts tell only each group's mean and deviation."""

    variable: Expression
    grid: np.ndarray

    def shapes(self) -> Shapes:
        return {"below": self.grid.size}

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        table, persons = self._values(site, [self.variable])
        values = table[:, 0]
        if count_people(persons, np.ones(len(values), bool)) < site.min_rows:
            return {"below": np.zeros(self.grid.size)}
        if site.min_rows > 1:
            values = smoothed(values, np.zeros(len(values), np.int64), persons, site.min_rows)
        return {"below": np.searchsorted(np.sort(values), self.grid.ravel(), side="right")}

    def describe(self) -> str:
        return "the rough distribution of a variable, for a spline's knots"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.COUNTS
