"""Summarise a table's columns, pool summaries across sites, and encode cells by a summary.

Cells arrive as float64: a number, or a place in the column's categories, with NaN where empty.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from conf.errors import BadInputError
from task import mapped
from task.data.signature import Column, Notation, Signature, key
from task.data.spellings import Spellings, common_spellings
from task.files import Arrays

DENSE_CELLS, DENSE_WIDTH = 2**25, 2048
"""Larger or wider one-hot tables are written out a batch at a time."""
ROUNDING = 1e-14
"""A deviation below this share of the mean is that of a constant column."""


def summarise(by_column: Iterable[np.ndarray], columns: Sequence[Column]) -> list[Column]:
    summaries = []
    for values, column in zip(by_column, columns, strict=True):
        known = values[~np.isnan(values)]
        summary: dict[str, object] = {"count": len(known)}
        summary["may_be_missing"] = len(known) < len(values)
        if column.categories is not None:
            codes, counts = np.unique(known, return_counts=True)
            summary["categories"] = [column.categories[int(code)] for code in codes]
            summary["shares"] = _shares(counts)
        elif len(known):
            # A constant column's deviation must be exactly 0, or scaling would blow up its noise.
            sd = float(known.std()) if known.min() < known.max() else 0.0
            summary |= {"mean": float(known.mean()) if sd else float(known[0]), "sd": sd}
        summaries.append(column.model_copy(update=summary).with_case(column.cased))
    return summaries


def _shares(counts: np.ndarray) -> list[float]:
    counts = counts.round().clip(0)  # as sites may have sent them
    return (counts / counts.sum()).tolist() if counts.any() else []


def with_even_shares(signature: Signature) -> Signature:
    """Formats 1 and 2 kept no shares. Only a column with gaps has learnt what its zeros mean."""
    rows = max((column.count for column in [*signature.columns, *signature.targets]), default=0)
    columns = [
        column.model_copy(update={"shares": []})
        if column.categories and column.shares is None and 0 < column.count == rows
        else column
        for column in signature.columns
    ]
    return signature.model_copy(update={"columns": columns})


def merged(summaries: Sequence[Column]) -> Column:
    """Return the column with the categories of all sites, and as yet no statistics."""
    filled = [summary for summary in summaries if summary.count] or summaries[:1]
    names = common_categories([summary.categories or [] for summary in filled])
    categories = None if filled[0].categories is None else names
    changes = {"categories": categories, "notation": _common_notation(filled)}
    column = filled[0].model_copy(update=changes).with_case(n for c in filled for n in c.cased)
    return (column.folded() if any(each.is_folded for each in filled) else column).without_moments()


def common_categories(sites: Sequence[Sequence[str]]) -> list[str]:
    names = sorted({name for own in sites for name in own})
    renamed = common_spellings(sites, Spellings(names).meaning)
    return [name for name in names if name not in renamed]


def _common_notation(columns: Sequence[Column]) -> Notation | None:
    """Where sites write numbers differently, none of their ways may be assumed of a new file."""
    notations = [column.notation for column in columns if column.notation]
    units = {notation.unit for notation in notations}
    if len(units - {""}) > 1 or {"%", ""} <= units:
        names = " and as ".join(unit[:20] or "plain numbers" for unit in sorted(units))
        raise BadInputError(f"the sites write column '{columns[0].name}' as {names}; use one unit")
    if len(ways := {(n.decimal, n.delimiter) for n in notations}) != 1:
        has_comma = any(decimal == "comma" for decimal, _ in ways)
        return (
            Notation(decimal="comma" if has_comma else "point", unit=max(units)) if ways else None
        )
    marks = "".join(mark for mark in ".," if any(mark in n.marks for n in notations))
    return notations[0].model_copy(update={"marks": marks, "unit": max(units)})


def aligned(cells: np.ndarray, own: Sequence[Column], agreed: Sequence[Column]) -> np.ndarray:
    """Return cells that are laid out as `own` in the `agreed` order and codes.

    A column that `own` lacks is empty, and so is a category that is not agreed, unless folded.
    """
    if [(c.name, c.categories) for c in own] == [(c.name, c.categories) for c in agreed]:
        return cells
    places = {key(column.name): place for place, column in enumerate(own)}
    moved = np.full((len(cells), len(agreed)), np.nan)
    for values, column in zip(moved.T, agreed, strict=True):
        if (place := places.get(key(column.name))) is None:
            continue
        names = own[place].categories
        if names is None and column.categories is None:
            values[:] = cells[:, place]
        elif names is not None and column.categories is not None:
            found = map(Spellings(column.categories).find, names)
            lookup = np.array([*(column.other if n is None else n for n in found), None], float)
            values[:] = lookup[np.nan_to_num(cells[:, place], nan=-1).astype(np.int64)]
    return moved


def moments(cells: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each column's filled cells, and the sums of their deviations and of their squares."""
    gaps = cells - centres
    return np.array([(~np.isnan(gaps)).sum(0), np.nansum(gaps, 0), np.nansum(gaps**2, 0)])


def category_counts(cells: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """Return how many cells have each category of each column, end to end."""
    counts = [
        np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=len(column.categories))
        for codes, column in zip(cells.T, columns, strict=True)
        if column.categories
    ]
    return np.concatenate([[], *counts])


def category_total(signature: Signature) -> int:
    return sum(len(column.categories or []) for column in signature.columns)


def with_moments(columns: Sequence[Column], sums: np.ndarray) -> list[Column]:
    """Add statistics from `moments` around the columns' present means.

    Around zero the means come out right. The deviations need a second pass around those.
    """
    summaries = []
    for column, count, total, squares in zip(columns, *sums.tolist(), strict=True):
        summary: dict[str, object] = {"count": round(count)}
        if count and column.categories is None:
            mean = column.mean + total / count
            sd = math.sqrt(max(0.0, squares / count - (total / count) ** 2))
            summary |= {"mean": mean, "sd": sd if sd > ROUNDING * abs(mean) else 0.0}
        summaries.append(column.model_copy(update=summary))
    return summaries


def with_statistics(signature: Signature, sums: Callable[[np.ndarray], Arrays]) -> Signature:
    """`sums` gives all sites' `rows`, their `category_counts` as `categories`, and their `moments`
    of the features and targets around the given centres."""
    columns = [*signature.columns, *signature.targets]
    for _ in range(2 if any(column.categories is None for column in columns) else 1):
        found = sums(np.array([column.mean for column in columns]))
        columns = with_moments(columns, found["moments"])
    ends = np.cumsum([len(column.categories or []) for column in columns], dtype=np.int64)
    for place, counts in enumerate(np.split(found["categories"], ends)[:-1]):
        changes: dict[str, object] = {"shares": _shares(counts)} if len(counts) else {}
        changes["may_be_missing"] = columns[place].count < round(found["rows"].item())
        columns[place] = columns[place].model_copy(update=changes)
    split = len(signature.columns)
    return signature.model_copy(update={"columns": columns[:split], "targets": columns[split:]})


def scaling(columns: Sequence[Column], standardize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return what to subtract from each column, and what to divide it by."""
    pairs = [(c.mean, c.sd or 1.0) if standardize else (0.0, 1.0) for c in columns]
    shift, scale = np.array(pairs).reshape(-1, 2).T
    return shift, scale


def bounds_of(columns: Sequence[Column]) -> np.ndarray:
    """Return the least values of the columns, and the greatest."""
    return np.array([column.bounds or (-np.inf, np.inf) for column in columns]).T


def encode(
    cells: np.ndarray,
    own: Sequence[Column],
    agreed: Sequence[Column],
    standardize: bool,
    total: int = 0,
) -> np.ndarray:
    """Return model inputs in the `agreed` order, from cells that are laid out as `own`.

    An empty number becomes the mean. So does an empty or unknown category, in its one-hot columns.
    `total` is the rows of the table, if these are a block of it.
    """
    cells, width = aligned(cells, own, agreed), sum(column.width for column in agreed)
    if any(column.bounds for column in agreed):
        cells = cells.clip(*bounds_of(agreed))
    if width == len(agreed) and all(column.categories is None for column in agreed):
        shift, scale = scaling(agreed, standardize)
        filled = np.where(np.isnan(cells), [column.mean for column in agreed], cells)
        filled -= shift
        return np.divide(filled, scale, out=filled).astype(np.float32)
    places: list[np.ndarray | int] = []
    values, start, gaps = [], 0, list[Gap]()
    for found, column, shift, scale in zip(
        cells.T, agreed, *scaling(agreed, standardize), strict=True
    ):
        if column.categories is None:
            places.append(start)
            values.append((np.nan_to_num(found, nan=column.mean) - shift) / scale)
        elif column.categories:
            if column.has_untrained_other:
                found = np.where(found == column.other, np.nan, found)
            gaps += [Gap(len(values), start, tuple(column.mix))] if np.isnan(found).any() else []
            places.append(start + np.nan_to_num(found).astype(np.int32))
            values.append(~np.isnan(found))
        start += column.width
        if column.has_indicator:
            places.append(start - 1)
            values.append(np.isnan(found) & column.may_be_missing)
    rows = len(cells)
    tables = _table(places, rows, np.int32), _table(values, rows, np.float32)
    sparse = SparseRows(*tables, width, frozenset(gaps))
    is_large = max(rows, total) * width > DENSE_CELLS or width > DENSE_WIDTH
    return cast(np.ndarray, sparse) if is_large and width > 4 * len(values) else sparse[:]


def concatenated(parts: Iterable[Any]) -> np.ndarray:
    """Join encoded tables, or any other arrays, without writing out those that are sparse."""
    if not isinstance(first := next(parts := iter(parts)), SparseRows):
        return mapped.joined(map(np.asarray, itertools.chain([first], parts)))
    every = [first, *parts]
    if not all(isinstance(part, SparseRows) for part in every):
        return mapped.joined(map(np.asarray, every))
    places, values = (mapped.joined(getattr(p, f) for p in every) for f in ("places", "values"))
    gaps = frozenset(gap for part in every for gap in part.gaps)
    return cast(np.ndarray, SparseRows(places, values, first.width, gaps))


def _table(columns: Sequence[np.ndarray | int], rows: int, kind: type) -> np.ndarray:
    table: np.ndarray = np.empty((rows, len(columns)), kind)
    for place, column in enumerate(columns):
        table[:, place] = column
    return table


class Gap(NamedTuple):
    """A categorical column with unknown cells, whose rows have the value 0 in this `slot`."""

    slot: int
    start: int
    mix: tuple[float, ...]


@dataclass(frozen=True)
class SparseRows:
    """Stands in for an array that is mostly one-hot zeros, and writes out the rows asked for."""

    places: np.ndarray
    values: np.ndarray
    width: int
    gaps: frozenset[Gap]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.width

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        values = self.values[rows]
        dense = np.zeros((*values.shape[:-1], self.width), np.float32)
        np.put_along_axis(dense, self.places[rows], values, -1)
        for slot, start, mix in self.gaps:
            dense[values[..., slot] == 0, start : start + len(mix)] = mix
        return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
