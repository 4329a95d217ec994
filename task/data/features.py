"""Summarise a table's columns, pool summaries across sites, and encode cells by a summary.

Cells arrive as float64: a number, or a place in the column's categories, with NaN where empty.
"""

import math
from collections.abc import Sequence

import numpy as np

from conf.errors import BadInputError
from task.data.signature import Column

MAX_ENCODED_CELLS = 2**30
ROUNDING = 1e-14
"""A deviation below this share of the mean is that of a constant column."""


def summarise(cells: np.ndarray, columns: Sequence[Column]) -> list[Column]:
    summaries = []
    for values, column in zip(cells.T, columns, strict=True):
        known = values[~np.isnan(values)]
        summary: dict[str, object] = {"count": len(known)}
        if column.categories is not None:
            summary["categories"] = [column.categories[int(code)] for code in np.unique(known)]
        elif len(known):
            # A constant column's deviation must be exactly 0, or scaling would blow up its noise.
            sd = float(known.std()) if known.min() < known.max() else 0.0
            summary |= {"mean": float(known.mean()) if sd else float(known[0]), "sd": sd}
        summaries.append(column.model_copy(update=summary))
    return summaries


def merged(summaries: Sequence[Column]) -> Column:
    """Return the column with the categories of all sites, and as yet no statistics."""
    filled = [summary for summary in summaries if summary.count] or summaries[:1]
    names = sorted({name for summary in filled for name in summary.categories or []})
    categories = None if filled[0].categories is None else names
    return filled[0].model_copy(
        update={"categories": categories, "count": 0, "mean": 0.0, "sd": 0.0}
    )


def aligned(cells: np.ndarray, own: Sequence[Column], agreed: Sequence[Column]) -> np.ndarray:
    """Return cells that are laid out as `own` in the `agreed` order and codes.

    A column that `own` lacks is empty, and so is a category that is not agreed.
    """
    if [(c.name, c.categories) for c in own] == [(c.name, c.categories) for c in agreed]:
        return cells
    places = {column.name: place for place, column in enumerate(own)}
    moved = np.full((len(cells), len(agreed)), np.nan)
    for values, column in zip(moved.T, agreed, strict=True):
        if (place := places.get(column.name)) is None:
            continue
        names = own[place].categories
        if names is None and column.categories is None:
            values[:] = cells[:, place]
        elif names is not None and column.categories is not None:
            wanted = {name: code for code, name in enumerate(column.categories)}
            lookup = np.array([*(wanted.get(name, np.nan) for name in names), np.nan])
            values[:] = lookup[np.nan_to_num(cells[:, place], nan=-1).astype(np.int64)]
    return moved


def moments(cells: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each column's filled cells, and the sums of their deviations and of their squares."""
    gaps = cells - centres
    return np.array([(~np.isnan(gaps)).sum(0), np.nansum(gaps, 0), np.nansum(gaps**2, 0)])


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


def scaling(columns: Sequence[Column], standardize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return what to subtract from each column, and what to divide it by."""
    pairs = [(c.mean, c.sd or 1.0) if standardize else (0.0, 1.0) for c in columns]
    shift, scale = np.array(pairs).reshape(-1, 2).T
    return shift, scale


def encode(
    cells: np.ndarray, own: Sequence[Column], agreed: Sequence[Column], standardize: bool
) -> np.ndarray:
    """Return model inputs in the `agreed` order, from cells that are laid out as `own`.

    An empty number becomes the mean. An empty or unknown category sets none of its columns.
    """
    width = sum(column.width for column in agreed)
    if len(cells) * width > MAX_ENCODED_CELLS:
        raise BadInputError(
            f"{len(cells):,} rows of {width:,} encoded features are over the limit of "
            f"{MAX_ENCODED_CELLS:,} cells; drop columns with task.ignore"
        )
    encoded, start = np.zeros((len(cells), width), np.float32), 0
    columns = zip(aligned(cells, own, agreed).T, agreed, *scaling(agreed, standardize), strict=True)
    for values, column, shift, scale in columns:
        if column.categories is None:
            encoded[:, start] = (np.nan_to_num(values, nan=column.mean) - shift) / scale
        else:
            codes = np.nan_to_num(values, nan=-1).astype(np.int64)
            encoded[codes >= 0, start + codes[codes >= 0]] = 1
        start += column.width
    return encoded
