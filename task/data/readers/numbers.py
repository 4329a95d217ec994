"""Read columns of text as numbers, with a decimal point or a decimal comma."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.data.readers.sheets import Sheet

EMPTY = pa.array(
    ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "."], pa.large_string()
)
LARGEST = 1e30
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    style: rf"^[+-]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?$"
    for style, (mark, group) in _MARKS.items()
}
# Also amounts such as "$5", "12 %", "(3)" or "inf", which are meant as numbers.
_NUMBER_LIKE = r"(?i)^[-+−($€£¥\s]*(\d[\d.,'\s\pZ]*(e[-+]?\d+)?|[.,]\d+|inf(inity)?)[%$€£¥)\s\pZ]*$"  # noqa: RUF001


def is_numeric(sheets: Sequence[Sheet], title: str) -> bool:
    """Judge by the majority, so that a few typing errors are reported and not made categories."""
    filled = alike = 0
    for sheet in sheets:
        cells = _filled(sheet, title)
        filled += len(cells) - cells.null_count
        alike += pc.sum(pc.match_substring_regex(cells, _NUMBER_LIKE)).as_py() or 0
    return 2 * alike >= filled


def read_numbers(
    sheet: Sheet, titles: Sequence[str], decimal: str, others: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return float64 columns with NaN for empty cells.

    One file has one decimal mark, so its `others` columns of numbers help to show it.
    """
    columns = {title: _filled(sheet, title) for title in titles}
    style = decimal
    if decimal == "auto":
        style = _find_style(sheet, columns | {title: _filled(sheet, title) for title in others})
    mark, group = _MARKS[style]
    numbers = {}
    for title, cells in columns.items():
        place = pc.index(pc.match_substring_regex(cells, _PATTERNS[style]), False).as_py()
        if place < 0:
            plain = pc.replace_substring(pc.replace_substring(cells, group, ""), mark, ".")
            numbers[title] = np.asarray(plain.cast(pa.float64()).fill_null(np.nan))
            place = next(iter(np.flatnonzero(np.abs(numbers[title]) > LARGEST)), -1)
        if place >= 0:
            problem = (
                f"column '{title}' must hold plain numbers with a decimal {style}; "
                "mend the cell, or list the column in task.categories"
            )
            raise sheet.fault(place, problem, cells[place].as_py())
    return numbers


def _filled(sheet: Sheet, title: str) -> Any:
    # Spaces and apostrophes can only be grouping digits, as in 1 200 or 1'200.
    cells = pc.replace_substring_regex(sheet.texts(title), r"[\pZ'](\d{3})\b", r"\1")
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), EMPTY), None, cells)


def _find_style(sheet: Sheet, columns: dict[str, Any]) -> str:
    """Let cells such as 1,5 decide for those such as 1,500, which could be either."""
    votes, undecided = {"point": 0, "comma": 0}, []
    for title, cells in columns.items():
        point, comma = (pc.match_substring_regex(cells, _PATTERNS[style]) for style in votes)
        votes["point"] += pc.sum(pc.and_not(point, comma)).as_py() or 0
        votes["comma"] += pc.sum(pc.and_not(comma, point)).as_py() or 0
        # A point is only in doubt where semicolons suggest a locale that groups digits with it.
        marked = pc.match_substring_regex(cells, "[.,]" if sheet.delimiter == ";" else ",")
        if (place := pc.index(pc.and_(pc.and_(point, comma), marked), True).as_py()) >= 0:
            undecided.append((title, place))
    if undecided and not any(votes.values()):
        title, place = undecided[0]
        problem = (
            f"column '{title}' could have a decimal mark or a thousands separator; "
            "set task.decimal=point or task.decimal=comma"
        )
        raise sheet.fault(place, problem, columns[title][place].as_py())
    return max(votes, key=votes.__getitem__)
