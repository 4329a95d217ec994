"""Notice what is in many tables and is seldom meant as data: row numbers, and a row of totals."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.validation import counted
from task.data.readers.sheet import TOTAL, Sheet, first
from task.data.signature import key

FEWEST_ROWS = 10
LAST_ROWS = 3
_ID = re.compile(r"(^|[\W_])(id|no|nr|number|index|row|key)\.?$")


def note_oddities(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> None:
    """`numbers` are the sheet's numeric features and target."""
    for title, values in numbers.items():
        if title != key(sheet.reading.label) and _is_row_number(title, values):
            sheet.notes.append(
                f"Column '{title}' looks like a row number or an id, and is used as a feature; "
                f"to leave it out, name it in task.id, task.time or task.ignore"
            )
    note_totals(sheet, numbers)


def note_totals(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> None:
    if (place := _total(sheet, numbers)) is not None:
        sheet.notes.append(
            f"Row {sheet.numbers[place]} looks like a row of totals, and is read as an example; "
            "if it is none, remove it from the file"
        )


def _is_row_number(title: str, values: np.ndarray) -> bool:
    start = values[:100]
    if len(values) < FEWEST_ROWS or (start != start.round()).any() or len(set(start)) < len(start):
        return False
    if (values != values.round()).any() or len(np.unique(values)) < len(values):
        return False
    is_dense = np.ptp(values) < 1.5 * len(values)
    return bool(is_dense or (np.diff(values) > 0).all() or _ID.search(title))


def _total(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> int | None:
    """Find a last row that adds up the others, or a row that says so where no other does."""
    if len(sheet) > LAST_ROWS:
        sums = [
            (values[-1], np.nansum(values[:-1]), np.nanmax(values[:-1], initial=0))
            for values in numbers.values()
        ]
        adds_up = [
            np.isclose(last, rest, rtol=1e-3) and last > 2 * most for last, rest, most in sums
        ]
        if sums and 2 * sum(adds_up) >= len(sums):
            return len(sheet) - 1
    for title, column in sheet.columns.items():
        if title in numbers or column.type not in (pa.string(), pa.large_string()):
            continue
        flags = pc.match_substring_regex(sheet.texts(title), TOTAL)
        place = first(flags)
        if place is not None and (flags.true_count == 1 or place >= len(sheet) - LAST_ROWS):
            return place
    return None


def note_outside(sheet: Sheet, title: str, values: np.ndarray, bounds: Sequence[float]) -> None:
    low, high = bounds
    if count := int(((values < low) | (values > high)).sum()):
        sheet.notes.append(
            f"Column '{title}' has {counted(count, 'number')} outside task.schema's range of "
            f"{low:g} to {high:g}, which the model takes as the nearer end"
        )
