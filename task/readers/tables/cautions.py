"""Say of each new row what the model has to guess at: missing, unseen and far-out values."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from task.data.signature import Column, key
from task.readers.tables.categories import is_filled
from task.readers.tables.sheet import Sheet

FAR = 5
"""Standard deviations from training's mean. No least or greatest value is kept: each is a row's."""

Marks = Iterator[tuple[str, np.ndarray]]
"""Each remark, with whether it holds of each row."""


def table_marks(sheet: Sheet, cells: np.ndarray, columns: Sequence[Column]) -> Marks:
    for values, column in zip(cells.T, columns, strict=True):
        title, is_missing = column.title or column.name, np.isnan(values)
        if column.categories is None:
            yield f"{title} far out", _is_far(values, column)
        elif column.name in sheet.columns and is_missing.any():
            yield f"{title} unseen", (is_unseen := is_missing & is_filled(sheet, column.name))
            is_missing &= ~is_unseen
        yield f"{title} missing", is_missing


def text_marks(sheet: Sheet, titles: Sequence[str]) -> Marks:
    for title in titles:
        is_missing = np.ones(len(sheet), bool)
        if key(title) in sheet.columns:
            is_missing = np.array(pc.equal(sheet.texts(title), "").to_pylist())
        yield f"{title} missing", is_missing


def in_words(marks: Iterable[tuple[str, np.ndarray]], rows: int) -> list[str]:
    words = np.full(rows, "", object)
    for remark, holds in marks:
        words[holds] += f"; {remark}"
    return [each[2:] for each in words]


def _is_far(values: np.ndarray, column: Column) -> np.ndarray:
    if column.bounds:
        low, high = column.bounds
    elif not column.count:  # nothing is known of it
        low, high = -np.inf, np.inf
    elif column.is_binary and column.sd:  # a rare 1 lies many deviations out
        low, high = 0, 1
    else:
        reach = FAR * column.sd or 1e-6 * abs(column.mean)
        low, high = column.mean - reach, column.mean + reach
    return (values < low) | (values > high)
