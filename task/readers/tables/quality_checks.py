"""Notice what is in many tables and is seldom meant as data: row numbers, and a row of totals."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.schema import Table
from conf.validation import counted
from task import mapped
from task.data.signature import Column, key
from task.readers.tables.ids import ID, PERSON
from task.readers.tables.sheet import TOTAL, Sheet, first, is_total

FEWEST_ROWS, MANY_ROWS, FILLED = 10, 30, 0.9
LAST_ROWS = 3
_COUNTER = re.compile(r"#|((record|row|case|serial)[\W_]?)?(no|nr|number|index|key)\.?|row|record")
_NUMBERED = re.compile(r"[\W_](no|nr|number|key)\.?$")


def row_numbers(
    sheet: Sheet, task: Table, columns: Sequence[Column], numbers: Mapping[str, np.ndarray]
) -> list[str]:
    """Return the titles of the `columns` that only number the rows, unless all of them do."""
    found = [
        column.title
        for column in columns
        if column.name in numbers
        and not task.accepts(column.name, by_name=True)
        and is_row_number(column.title, numbers[column.name])
    ]
    return found if len(found) < len(columns) else []


def note_totals(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> None:
    if (place := _total(sheet, numbers)) is not None:
        sheet.notes.append(
            f"Row {sheet.numbers[place]} looks like a row of totals, and is read as an example; "
            "if it is none, remove it from the file"
        )


def is_row_number(title: str, cells: np.ndarray) -> bool:
    """A measurement at a small site may be distinct by chance, so weaker signs need more rows."""
    start = cells[:100][~np.isnan(cells[:100])]
    if (start != start.round()).any() or len(set(start)) < len(start):
        return False
    values = cells[~np.isnan(cells)]
    if (count := len(values)) < max(2, FILLED * len(cells)):
        return False
    if (values != values.round()).any() or len(np.unique(values)) < count:
        return False
    if ID.fullmatch(title) or PERSON.fullmatch(key(title)) or _COUNTER.fullmatch(key(title)):
        return True
    steps = np.diff(values)
    if count < MANY_ROWS:
        return count >= FEWEST_ROWS and bool((steps == 1).all())
    # A sorted measurement has wider gaps in its tails than numbers that rise with the rows.
    is_even = (steps > 0).all() and np.corrcoef(values, np.arange(count))[0, 1] > 0.995
    is_named = count >= 3 * MANY_ROWS and _NUMBERED.search(key(title))
    return bool(is_even or is_named or np.ptp(values) < 1.5 * count)


def ends_in_totals(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> bool:
    """Whether the last row adds up the others, or says that it is their mean and is."""
    if len(sheet) <= LAST_ROWS:
        return False
    says_so, fits = is_total(column[-1].as_py() for column in sheet.columns.values()), []
    for last, rest in ((values[-1], values[:-1]) for values in numbers.values()):
        rest = rest[~np.isnan(rest)]
        mapped.release()
        if says_so and (np.isnan(last) or not len(rest)):
            continue
        is_sum = np.isclose(last, rest.sum(), rtol=1e-3) and last > 2 * rest.max(initial=0)
        fits.append(is_sum or (says_so and abs(last - rest.mean()) < rest.std() / 20))
    return bool(fits) and 2 * sum(fits) >= len(fits)


def without_last_row(sheet: Sheet) -> Sheet:
    sheet.notes.append(f"Not using row {sheet.numbers[-1]}, which sums up the others")
    return sheet.select(np.arange(len(sheet) - 1))


def _total(sheet: Sheet, numbers: Mapping[str, np.ndarray]) -> int | None:
    """Find a last row that adds up the others, or a row that says so where no other does."""
    if ends_in_totals(sheet, numbers):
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
