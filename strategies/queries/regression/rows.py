"""A site's rows of a model, and the people behind each term. Both are found once for a study."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from strategies.queries.base import Site
from strategies.queries.exact_fit import PEOPLE_PER_TERM, people_in_both
from strategies.queries.table import Table
from task.data.people import count_people, is_small, people_apart
from task.data.signature import Signature
from task.data.splitting import linked
from task.loading.data import once
from task.regression.expressions import Expression
from task.regression.families import CHUNK_ROWS
from task.regression.model import Model, Named, SiteRows, ordered_rows, values_of

DOMINANT = 0.99
"""The people behind a derived term are the fewest who have this share of its variation."""
FEW_VALUES = 3


def table_at(site: Site) -> Table:
    """Its columns each lie in one piece, which is how terms read them."""

    def read() -> Table:
        table = site.table()
        cells = np.empty(table.cells.shape, order="F")
        for start in range(0, len(table), CHUNK_ROWS):
            cells[start : start + CHUNK_ROWS] = table.cells[start : start + CHUNK_ROWS]
        return replace(table, cells=cells)

    return once(("table", site.data.fingerprint), site.signature, read)


def categorical(signature: Signature) -> set[str]:
    return {column.name for column in signature.columns if column.categories is not None}


def checked(model: Model) -> list[Named]:
    """Return all that enough people must stand behind, with what the model measures first."""
    named = [*model.measured, *model.references]
    seen = {each.value.model_dump_json() for each in named}
    for each in [*named, *model.strata]:
        for part in (part for part in each.value.parts() if part.is_condition):
            if (text := part.model_dump_json()) not in seen:
                seen.add(text)
                named.append(Named(name=each.name, value=part))
    return named


@dataclass(frozen=True)
class Support:
    """People, for each of the `checked`. A count need only be right if it is small."""

    people: int
    alone: np.ndarray
    """Those who lack its commonest value, and 1 where it `is_empty`."""
    paired: np.ndarray
    """The fewest in any of its combinations with another, if both have few values."""
    by_outcome: np.ndarray
    """The same for its combinations with the outcomes."""
    is_crowded: bool
    """Whether there are too many terms for so few people."""
    is_empty: np.ndarray
    """Whether it is derived and sets nobody apart. That is answered as if it set one person apart,
    or a formula could ask whether a patient exists."""

    @property
    def least(self) -> np.ndarray:
        return np.asarray(np.minimum(self.alone, self.paired))


@dataclass(frozen=True)
class Prepared:
    rows: SiteRows
    is_invalid: np.ndarray
    """Whether each of the `checked`, and last any of the strata, is somewhere not a number."""
    support: Support
    missing: np.ndarray
    """The rows that are left out, and those that lack each required column. Below, the people."""

    @classmethod
    def at(cls, site: Site, model: Model) -> Self:
        key = model, site.signature, site.min_rows
        return once(("regression", site.data.fingerprint), key, lambda: cls._read(site, model))

    @classmethod
    def _read(cls, site: Site, model: Model) -> Self:
        table, named = table_at(site), checked(model)
        columns = functools.cache(table.__getitem__)
        kept, strata = ordered_rows(model, columns, len(table))
        ones = Expression(operation="number", numbers=[1.0])
        expressions = [ones, *(each.value for each in [*named, *model.strata])]
        values = values_of(expressions, columns, kept)
        is_invalid = np.isnan(values[:, 1:]).any(0)
        values[:, 1 + np.flatnonzero(is_invalid)] = 0
        persons = None if table.persons is None else table.persons[kept]
        cells = _cells(model, named, values[:, 1 : 1 + len(named)], persons, site.min_rows)
        is_empty = (cells[0] == 0) & ~is_invalid[: len(named)] & (site.min_rows > 1)
        for place in np.flatnonzero(is_empty):
            value = named[place].value
            varies = (len(np.unique(columns(name)[kept])) > 1 for name in value.columns())
            is_empty[place] = not value.is_plain(categorical(site.signature)) and any(varies)
        cells[0][is_empty] = 1
        if is_invalid.any():
            values[:] = 0
        units = linked(site.examples.groups, table.persons)
        if units is not None:
            units = np.unique(units[kept], return_inverse=True)[1]
        rows = SiteRows(model, values[:, : 1 + len(model.measured)], strata, units)

        is_used = np.zeros(len(kept), bool)
        for stratum in rows.strata:
            is_used[stratum.rows] = stratum.is_informative
        people = count_people(persons, np.ones(len(kept), bool))
        needed = PEOPLE_PER_TERM * (1 + int(np.count_nonzero(cells[0][: len(model.terms)])))
        is_crowded = is_small(np.array([people, count_people(persons, is_used)]), needed).any()
        gaps = [np.isnan(columns(name)) for name in model.required]
        gaps.insert(0, functools.reduce(np.logical_or, gaps, np.zeros(len(table), bool)))
        missing = np.reshape([(gap.sum(), table.count_people(gap)) for gap in gaps], (-1, 2)).T
        return cls(rows, is_invalid, Support(people, *cells, bool(is_crowded), is_empty), missing)


def _cells(
    model: Model,
    named: Sequence[Named],
    table: np.ndarray,
    persons: np.ndarray | None,
    min_rows: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if min_rows == 1 or not len(table):
        everyone = np.full(len(named), len(table))
        return everyone, everyone, everyone
    alone, sides, owners = np.zeros(len(named), np.int64), [], []
    for place, (each, values) in enumerate(zip(named, table.T, strict=True)):
        alone[place] = people_apart(persons, values)
        if (
            len(np.unique(values[:100])) <= FEW_VALUES
            and 1 < len(found := np.unique(values)) <= FEW_VALUES
        ):
            sides += [values == value for value in found]
            owners += [place] * len(found)
        if alone[place] and each.value.operands and not each.value.is_condition:
            alone[place] = _people_behind(values, persons)
    together = people_in_both(np.reshape(sides, (-1, len(table))).T.astype(bool), persons)
    counts, owned = np.where(together, together, len(table)), np.array(owners, np.int64)
    outcomes = np.isin(owned, len(model.terms) + np.arange(len(model.outcomes)))
    paired, by_outcome = np.full((2, len(named)), len(table))
    np.minimum.at(paired, owned, counts.min(1, initial=len(table)))
    np.minimum.at(by_outcome, owned, counts[:, outcomes].min(1, initial=len(table)))
    return alone, paired, by_outcome


def _people_behind(values: np.ndarray, persons: np.ndarray | None) -> int:
    """The oldest few have all of exp(age), though everyone has a value of their own."""
    gaps = np.abs(values - np.median(values))
    shares = np.sort(gaps if persons is None else np.bincount(persons, gaps))[::-1].cumsum()
    return 1 + int(np.searchsorted(shares, DOMINANT * shares[-1]))
