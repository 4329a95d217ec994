"""Read a column of dates or numbers as keys by which rows sort in time."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.data.signature import key
from task.readers.tables.numbers import read_numbers
from task.readers.tables.numerals import Numerals
from task.readers.tables.sheet import Sheet, is_among

_NUMBER = r"^[+-]?\d[\d ']*([.,]\d+)?([eE][+-]?\d+)?$"
_MONTH_AND_YEAR = r"^(\d{1,2})[./-]((?:19|20)\d\d)$"
_YEAR_LAST = r"^(?P<first>\d{1,2})(?P<mark>[./-]) ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d\d)\b"
# Without one, the parser would supply this year.
_HAS_YEAR = r"\d{4}|\d[- ]\pL{3,}[- ]\d\d"


def holds_numbers(sheets: Sequence[Sheet], title: str) -> bool:
    """Whether the cells that are not missing are plain numbers."""
    cells = pc.unique(pa.chunked_array([sheet.texts(title) for sheet in sheets]))
    cells = cells.filter(pc.invert(is_among(pc.utf8_lower(cells), sheets[0].reading.marks.numbers)))
    return _all(cells, _NUMBER) and not _all(cells, _MONTH_AND_YEAR)


_MONTH = (
    r"(jan(uary?)?|feb(ruary?)?|m[aä]r(ch|z)?|apr(il)?|ma[yi]|jun[ei]?|jul[yi]?|aug(ust)?"
    r"|sep(t|tember)?|o[ck]t(ober)?|nov(ember)?|de[cz](ember)?)\.?"
)
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR = r"(1[5-9]|2[01])\d\d"
_DATES = (
    rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}",
    rf"{_YEAR}-(0[1-9]|1[012])",
    rf"{_DAY}[-/.] ?{_DAY}[-/.] ?({_YEAR}|\d\d)",
    rf"({_DAY}\.?[- /]?)?{_MONTH}[- /]?({_YEAR}|\d\d)",
    rf"{_MONTH} {_DAY},? {_YEAR}",
    r"\d\d?:[0-5]\d:[0-5]\d(\.\d+)?",
)
_DATE = rf"(?i)^({'|'.join(_DATES)})([T :,]+\d\d?:\d\d.*)?$"
SAMPLE, MOST = 1000, 0.9


def has_dates(sheet: Sheet, title: str) -> bool:
    """Whether the file stores the column as dates or times, or nearly all its cells are dates."""
    kind = sheet.column(title).type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return True
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return False
    cells = sheet.texts(title)
    for part in (cells[:SAMPLE], cells):  # the first rows rule most columns out
        filled = part.filter(pc.invert(is_among(pc.utf8_lower(part), sheet.reading.marks.numbers)))
        dates = pc.match_substring_regex(filled, _DATE).true_count
        if dates < MOST * len(filled):
            return False
    return bool(dates)


def read_times(sheets: Sequence[Sheet], title: str) -> list[np.ndarray]:
    """Return each sheet's keys: its numbers as they are, or its dates in seconds since 1970."""
    cells = pa.chunked_array([sheet.texts(title) for sheet in sheets])
    ends = np.cumsum([len(sheet.numbers) for sheet in sheets])

    def fault(place: int, problem: str) -> Exception:
        at = int(np.searchsorted(ends, place, "right"))
        start = ends[at] - len(sheets[at].numbers)
        cell = cells[place].as_py() or None
        return sheets[at].fault(place - start, f"column '{title}' (task.time) {problem}", cell)

    distinct = pc.unique(cells)
    places = np.asarray(pc.index_in(cells, distinct))
    if is_numeric := holds_numbers(sheets, title):
        columns = [Numerals(sheet, key(title)) for sheet in sheets]
        readings = [np.concatenate([read_numbers([c])[c.title].values for c in columns])]
    else:
        readings = [_seconds(distinct, order)[places] for order in _orders(distinct)]
    keys = min(readings, key=lambda reading: (np.isnan(reading).sum(), _unevenness(reading)))
    for place in np.flatnonzero(np.isnan(keys)):
        if is_numeric:
            advice = "for a time to an event, use task.target=survival and task.duration"
            raise fault(int(place), f"orders the split, so every row needs it; {advice}")
        raise fault(int(place), "needs a date in every row, such as 2024-01-31, or a number")
    if len(readings) > 1 and not np.isnan(readings).any():
        one, other = (np.unique(reading, return_inverse=True)[1] for reading in readings)
        for place in np.flatnonzero(one != other):
            raise fault(
                int(place), "could have the day or the month first; write dates as 2024-01-31"
            )
    return np.split(keys, ends[:-1])


def _unevenness(keys: np.ndarray) -> float:
    """1/1, 2/1, ... 12/1 of each year sort alike either way, but only months have no gaps."""
    steps = np.diff(np.unique(keys[~np.isnan(keys)]))
    return float(steps.max() / steps.min()) if len(steps) else 1.0


def _all(cells: Any, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern)).as_py()


def _orders(cells: Any) -> list[str]:
    """Return the ways in which dates that end in a year may be meant, as year-month-day."""
    marks = set(pc.struct_field(pc.extract_regex(cells, _YEAR_LAST), "mark").to_pylist())
    day_first, month_first = r"\4-\3-\1", r"\4-\1-\3"
    return [day_first, month_first] if marks & {"/", "-"} else [day_first]


def _seconds(cells: Any, order: str) -> np.ndarray:
    """Return NaN for what is not a date."""
    import pandas  # slow to import

    cells = pc.replace_substring_regex(cells, _MONTH_AND_YEAR, r"\2-\1-01")
    for short, century in ((r"69|[7-9]\d", "19"), (r"\d\d", "20")):  # as POSIX has it
        pattern = rf"^(\d{{1,2}}[./-] ?\d{{1,2}}[./-] ?)({short})\b"
        cells = pc.replace_substring_regex(cells, pattern, rf"\1{century}\2")
    cells = pc.replace_substring_regex(cells, _YEAR_LAST, order)
    epoch = pandas.Timestamp(0, tz="UTC").as_unit("s")  # nanoseconds reach back only to 1677
    texts = pandas.Series(cells.to_pylist(), dtype=object)
    dates = pandas.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    seconds = np.array((dates - epoch).dt.total_seconds())
    # The rest have a month's name or a 12-hour clock. Here a 13th month would become a day.
    is_worded = np.asarray(pc.match_substring_regex(cells, _HAS_YEAR)) & np.isnan(seconds)
    rest = [
        n for n in np.flatnonzero(is_worded) if not re.match(r"\d{4}-(1[3-9]|[2-9]\d)", texts[n])
    ]
    if rest:
        dates = pandas.to_datetime(texts[rest], format="mixed", utc=True, errors="coerce")
        seconds[rest] = (dates - epoch).dt.total_seconds()
    return seconds
