"""Delimited text as numbered rows of cells.

The readers in `datasets` and DuckDB can drop or shift a ragged row without a word, and DuckDB's
sniffer takes decimal commas for separators. Here the caller knows what the columns should be,
which settles the separator.
"""

import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import BadInputError

MAX_CELL_CHARACTERS = 10_000_000
HEAD_ROWS = 50
DELIMITERS = ",;\t|"


def fault(source: object, number: int, problem: str, cell: str | None = None) -> BadInputError:
    error = BadInputError(f"{source}, row {number}: {problem}")
    if cell is not None:
        error.add_note(f"found {cell[:40]!r}")
    return error


@dataclass(frozen=True)
class Row:
    path: Path
    number: int
    cells: list[str]

    def fault(self, problem: str, cell: str | None = None) -> BadInputError:
        return fault(self.path, self.number, problem, cell)


def text_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            yield from file
        except UnicodeDecodeError:
            raise BadInputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def find_delimiter(path: Path, fit: Callable[[list[str]], Any]) -> str:
    """Return the separator under which one of the first rows has the highest `fit`."""
    lines = list(itertools.islice(filter(str.strip, text_lines(path)), HEAD_ROWS)) or [""]

    def best_fit(delimiter: str) -> Any:
        return max(fit(next(_reader([line], delimiter, strict=False), [])) for line in lines)

    try:
        return max(DELIMITERS, key=best_fit)
    except csv.Error:
        return ","  # the pass over the rows names the fault, and its row


def delimited_rows(path: Path, delimiter: str = ",") -> Iterator[Row]:
    """Yield the rows that hold anything, with their cells stripped."""
    is_quoted = delimiter != "\t" or _is_quoted_tsv(path)
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = _reader(text_lines(path), delimiter, quoting=quoting, strict=True)
    number = 0
    try:
        for number, texts in enumerate(reader, start=1):
            cells = [text.strip() for text in texts]
            if any(cells):
                yield Row(path, number, cells)
    except csv.Error as error:
        raise fault(path, number + 1, f"its quotes are broken ({error})") from None


def _reader(lines: Any, delimiter: str, **options: Any) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _is_quoted_tsv(path: Path) -> bool:
    """Tell quoting from quotation marks that are text, which would swallow the rows between."""
    try:
        rows = _reader(text_lines(path), "\t", strict=True)
        return not any("\t" in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def headerless_rows(paths: list[Path], columns: range, layout: str) -> list[Row]:
    """Return rows that all have one of the widths in `columns`."""
    rows: list[Row] = []
    for path in paths:
        delimiter = find_delimiter(path, lambda cells: len(cells) in columns)
        for row in delimited_rows(path, delimiter):
            width = (
                len(rows[0].cells) if rows else min(max(len(row.cells), columns[0]), columns[-1])
            )
            if len(row.cells) < width or any(row.cells[width:]):
                raise row.fault(f"expected {width} columns ({layout}), not {len(row.cells)}")
            rows.append(Row(path, row.number, row.cells[:width]))
    if not rows:
        raise BadInputError(f"{paths[0]} has no rows")
    return rows
