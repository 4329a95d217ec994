"""Find the row that names a file's columns, or take the names from `task.columns`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from conf.errors import BadInputError
from conf.validation import counted
from task.data.signature import key
from task.readers.tables.marks import SPREADSHEET_ERRORS, Marks
from task.readers.tables.rows import Row
from task.readers.tables.sheet import Reading, check_width, no_column

LONG_SERIES = 8
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
# As in 12.5, <5, $3 or 80 kg, but not 10^9/L, 1/min, 0/1 or 1=yes.
_AMOUNT = re.compile(r"(?!10 ?[\^*⁰-⁹³E]|\d ?[/=]\D|0/1$)[-+−<>≤≥~$€£¥(\s]*[.,]?\d")  # noqa: RUF001
_UNIT = re.compile(
    r"(?i)[/%‰°^²³$€£]|^[(\[].*[)\]]$|^(in )?(y|yrs?|years?|months?|weeks?|d|days?|h|hrs?|hours?"
    r"|min|minutes?|m?s|sec|seconds?|[kmµμn]?g|lbs?|[kcmµμn]?m|[dmµμf]?l|mm ?hg|[hk]?pa|bpm|k?hz"
    r"|[kmµμ]?(mol|v|w|j|cal)|i?u|usd|eur|gbp|points|count|percent)$"
)
_NAME_THEM = "name the columns with task.columns=[NAME,NAME,...]"


@dataclass(frozen=True)
class Header:
    titles: list[str]
    last: Row | None
    """The last row that is not data."""
    notes: list[str] = field(default_factory=list)


def likeness(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int, bool]:
    """Rank a row as the header: by the wanted names in it, then by being more than a title."""
    return len({*map(key, wanted)} & {*map(key, cells)}), sum(map(bool, cells)) > 1


def find_header(path: Path, head: list[Row], reading: Reading) -> Header:
    """`head` is the first rows that hold anything."""
    if not head:
        raise BadInputError(f"{path} has no rows")
    check_width(path, max((row.cells for row in head), key=len))
    if reading.columns:
        return _given(head, list(reading.columns), reading)
    place = max(range(len(head)), key=lambda n: likeness(head[n].cells, reading.sought))
    header, below = head[place], head[place + 1 :]
    names = {*map(key, header.cells)}
    wanted = [
        max(reading.rules.sources_of(title), key=lambda name: key(name) in names)
        for title in reading.wanted
    ]
    lacking = [title for title in wanted if key(title) not in map(key, header.cells)]
    found = [title for title in wanted if title not in lacking]
    if lacking and not (reading.is_new and found):
        advice = f". If it has no header, {_NAME_THEM}"
        is_doubtful = any(map(_NUMBER.fullmatch, header.cells)) or _recurs(header, below, reading)
        raise no_column(path, lacking[0], header.filled(), advice if is_doubtful else "")
    is_trusted = reading.is_new and not lacking
    if found and not is_trusted and _is_data(header, below, found[0], reading):
        raise header.fault(f"this looks like data, not a header; {_NAME_THEM}")
    for above in head[:place]:
        if len(above.filled()) >= max(2, len(header.filled())):
            raise above.fault(f"this looks like data, but the header is in row {header.number}")
    return _past_units(Header(header.cells, header, _skipped(head[:place])), below, reading)


def _past_units(header: Header, below: list[Row], reading: Reading) -> Header:
    """Pass over a row that gives the columns' units, or their longer names."""
    if len(below) < 2 or (row := below[0]).cells == header.titles:
        return header
    # Units of which none applies. Among rows to predict it may be a row with no values.
    is_dashes = not reading.is_new and all(not cell.strip("-–—") for cell in row.cells)  # noqa: RUF001
    if not (is_dashes or _has_units(row, below[1:], reading)):
        return header
    start = ", ".join(row.filled())[:40]
    note = f"Not using row {row.number}, which has units or names and no values: {start!r}"
    return Header(header.titles, row, [*header.notes, note])


def _has_units(row: Row, below: list[Row], reading: Reading) -> bool:
    marks, over_numbers, recurs = {*reading.marks.numbers, *Marks().numbers}, list[str](), False
    for cell, column in zip(row.cells, _columns(below, len(row.cells), reading), strict=True):
        if cell.lower() in marks:
            continue
        if _AMOUNT.match(cell) or cell in SPREADSHEET_ERRORS:
            return False
        recurs |= key(cell) in map(key, column)
        if 2 * sum(bool(_AMOUNT.match(other)) for other in column) > len(column):
            over_numbers.append(cell)
    units = {*filter(_UNIT.search, over_numbers)}
    return len(units) > 1 or (not recurs and (bool(units) or len(over_numbers) > 1))


def _skipped(rows: list[Row]) -> list[str]:
    if not rows:
        return []
    start = " ".join(rows[0].filled())[:40]
    return [f"Not using {counted(len(rows), 'row')} above the table, from {start!r}"]


def _columns(rows: list[Row], width: int, reading: Reading) -> list[list[str]]:
    """Return each column's cells that are not missing."""
    marks = set(reading.marks.numbers)
    padded = [row.cells + [""] * width for row in rows]
    return [[cells[n] for cells in padded if cells[n].lower() not in marks] for n in range(width)]


def _recurs(row: Row, below: list[Row], reading: Reading) -> bool:
    columns = _columns(below, len(row.cells), reading)
    return any(cell in column for cell, column in zip(row.cells, columns, strict=True))


def _has_word_over_numbers(row: Row, below: list[Row], reading: Reading) -> bool:
    return any(
        column and all(map(_NUMBER.fullmatch, column))
        for cell, column in zip(row.cells, _columns(below, len(row.cells), reading), strict=True)
        if cell.lower() not in reading.marks.numbers and not _NUMBER.fullmatch(cell)
    )


def _is_data(row: Row, below: list[Row], title: str, reading: Reading) -> bool:
    """Whether the row in which `title` was found is like those below it."""
    if _has_word_over_numbers(row, below, reading):
        return False
    columns = _columns(below, len(row.cells), reading)
    place = [*map(key, row.cells)].index(key(title))
    if not _NUMBER.fullmatch(row.cells[place]):
        # A header that comes again is a fault of its own.
        is_repeated = any(other.cells == row.cells for other in below)
        has_numbers = any(map(_NUMBER.fullmatch, row.cells))
        return has_numbers or not is_repeated if row.cells[place] in columns[place] else False
    words = [n for n, cell in enumerate(row.cells) if not _NUMBER.fullmatch(cell)]
    if any(row.cells[n] in columns[n] for n in words):
        return True
    numbers = np.array([float(c.replace(",", ".")) for c in filter(_NUMBER.fullmatch, row.cells)])
    return not _is_series(numbers)


def _is_series(numbers: np.ndarray) -> bool:
    """Whether numbers could name columns: years, places such as 0, 1, 2, or wavelengths."""
    steps = np.diff(numbers)
    if len(set(numbers.tolist())) < len(numbers):
        return False
    if np.isin(numbers, np.arange(1800, 2200)).all():
        return True
    if len(numbers) > 1 and numbers[0] in (0, 1) and (steps == 1).all():
        return True
    is_even = len(numbers) > 2 and np.allclose(steps, steps[0])
    return bool(is_even or (len(numbers) >= LONG_SERIES and len(set(np.sign(steps))) == 1))


def _given(head: list[Row], names: list[str], reading: Reading) -> Header:
    """A file may have a header all the same, as may new rows that lack the label."""
    titles = 0
    while titles < len(head) - 1 and _is_title(head[titles], reading):
        titles += 1
    row, notes, known = head[titles], _skipped(head[:titles]), [*map(key, names)]
    cells = [*map(key, row.cells)]
    matches = {cell for cell in cells if cell in known and not _NUMBER.fullmatch(cell)}
    if cells[: len(known)] == known or 2 * len(matches) > len(row.filled()):
        is_renamed = len(cells) == len(known) and all(
            cells.index(cell) == known.index(cell) for cell in matches
        )
        header = Header(names if is_renamed else row.cells, row, notes)
        return _past_units(header, head[titles + 1 :], reading)
    below = head[titles + 1 :]
    if not any(map(_NUMBER.fullmatch, cells)) and _has_word_over_numbers(row, below, reading):
        raise row.fault("this looks like a header, but task.columns gives other names")

    last = head[titles - 1] if titles else None
    used = max(n for r in head[titles:] for n, cell in enumerate(r.cells, start=1) if cell)
    unlabelled = [name for name in names if key(name) not in map(key, reading.labels)]
    may_lack_label = reading.is_new and used <= len(unlabelled) < len(names)
    if may_lack_label and len(cells) == len(unlabelled):
        if unlabelled != names[:-1]:
            notes.append(f"The rows are read as task.columns without '{reading.label}'")
        return Header(unlabelled, last, notes)
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise row.fault(f"it has {len(cells)} cells, but task.columns names {len(names)}")
    if may_lack_label and unlabelled != names[:-1]:
        raise row.fault("it may lack the label or its last cell; add a header to the file")
    return Header(names, last, notes)


def _is_title(row: Row, reading: Reading) -> bool:
    is_alone = len(row.cells if reading.is_new else row.filled()) == 1
    is_wide = len(reading.columns or ()) > 2
    return row.names_delimiter() or (
        is_wide and is_alone and not _NUMBER.fullmatch(row.filled()[0])
    )
