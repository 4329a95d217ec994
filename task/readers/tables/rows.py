"""Delimited text as numbered rows of cells."""

import csv
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from conf.errors import BadInputError
from conf.validation import counted
from task.readers.tables.decoding import read_utf8, without_last_breaks
from task.readers.tables.quotes import Quoting, find_quoting, refuse_swallowed_rows
from task.readers.tables.sheet import fault

MAX_CELL_CHARACTERS = 10_000_000
HEAD_ROWS = 50
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Row:
    path: Path
    number: int
    cells: list[str]
    lines: int = 0
    """How many lines of the file end with it or before."""

    def fault(self, problem: str, cell: str | None = None) -> BadInputError:
        return fault(self.path, self.number, problem, cell)

    def names_delimiter(self) -> bool:
        """Whether it is the line `sep=;`, which is meant for Excel."""
        return self.number == 1 and self.filled() == ["sep="]

    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def lines_of(text: memoryview) -> Iterator[str]:
    return io.TextIOWrapper(pa.BufferReader(text), "utf-8", newline="")


def find_delimiter(
    text: memoryview, fit: Callable[[list[list[str]]], Any], candidates: str = DELIMITERS
) -> str:
    """Return the first of the separators under which the first lines have the highest `fit`.

    The caller knows what the columns should be. A sniffer takes decimal commas for separators.
    """
    lines = list(itertools.islice(filter(str.strip, lines_of(text)), HEAD_ROWS)) or [""]
    try:
        return max(candidates, key=lambda d: fit([next(_reader([x], d), []) for x in lines]))
    except csv.Error:
        return ","  # the pass over the rows names the fault, and its row


def split_rows(path: Path, text: memoryview, delimiter: str, quoting: Quoting) -> Iterator[Row]:
    """Yield every row, even an empty one, with its cells stripped."""
    style = csv.QUOTE_NONE if quoting is Quoting.NONE else csv.QUOTE_MINIMAL
    reader = _reader(lines_of(text), delimiter, quoting=style, strict=quoting is Quoting.BROKEN)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            yield Row(path, number, [cell.strip() for cell in cells], reader.line_num)
    except csv.Error as error:
        raise fault(path, number + 1, f"its quotes are broken ({error})") from None


def _reader(lines: Any, delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def sort_empty_rows(numbers: np.ndarray, empty: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return which of the `empty` rows to predict get no answer, and notes on all of them.

    Answers are matched to rows by position, so only those go that spreadsheets leave at the end.
    """
    filled = np.delete(np.arange(len(numbers)), empty)
    is_last = empty > (filled[-1] if len(filled) else len(numbers))
    fates = {"answered as if all were missing": empty[~is_last], "not answered": empty[is_last]}
    notes = [
        f"{counted(len(places), 'empty row')}, from row {numbers[places[0]]}: {fate}"
        for fate, places in fates.items()
        if len(places)
    ]
    return empty[is_last], notes


def _fitting(columns: range, head: list[list[str]]) -> tuple[int, int]:
    """Count the rows of a right width: those that begin with a number, and all."""
    rows = [cells for cells in head if len(cells) >= columns[0] and not any(cells[columns[-1] :])]
    return sum(cells[0].strip().replace(".", "").isdecimal() for cells in rows), len(rows)


def headerless_rows(
    paths: list[Path], columns: range, layout: str, is_new: bool = False
) -> tuple[list[Row], list[str]]:
    """Return rows that all have one of the widths in `columns`, and notes on reading them."""
    rows: list[Row] = []
    notes: list[str] = []
    for path in paths:
        text, guesses = read_utf8(path)
        delimiter = find_delimiter(text, functools.partial(_fitting, columns))
        every = list(
            split_rows(path, without_last_breaks(text), delimiter, find_quoting(text, delimiter))
        )
        every = [row for row in every if not row.names_delimiter()]
        if not (filled := [row for row in every if any(row.cells)]):
            continue
        width = len((rows or filled)[0].cells)
        width = min(max(width, columns[0]), columns[-1])
        for row in filled:
            if len(row.cells) < width or any(row.cells[width:]):
                raise row.fault(f"expected {width} columns ({layout}), not {len(row.cells)}")
        if every[-1].lines > every[-1].number:
            cells = [
                pa.array([r.cells[n] for r in filled], pa.large_string()) for n in range(width)
            ]
            notes += refuse_swallowed_rows(path, cells, [r.number for r in filled], delimiter)
        kept = filled
        if is_new:
            kept = [row for row in every if width == 1 or len(row.cells) > 1]
            empty = np.flatnonzero([not any(row.cells) for row in kept])
            last, remarks = sort_empty_rows(np.array([row.number for row in kept]), empty)
            kept, guesses = kept[: len(kept) - len(last)], guesses + remarks
        rows += [Row(path, row.number, (row.cells + [""] * width)[:width]) for row in kept]
        notes += guesses
    if not rows:
        raise BadInputError(f"{paths[0]} has no rows")
    return rows, notes
