"""Delimited text as numbered rows of cells.

Not through `datasets` or DuckDB, whose readers can drop or shift a ragged row without a word.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from conf.errors import BadInputError

MAX_CELL_CHARACTERS = 10_000_000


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


def delimited_rows(path: Path, delimiter: str = ",", *, quoted: bool = True) -> Iterator[Row]:
    """Yield the rows that hold anything, with their cells stripped."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(
        text_lines(path),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 0
    try:
        for number, texts in enumerate(reader, start=1):
            cells = [text.strip() for text in texts]
            if any(cells):
                yield Row(path, number, cells)
    except csv.Error as error:
        raise fault(path, number + 1, f"its quotes are broken ({error})") from None


def headerless_rows(paths: list[Path], columns: range, layout: str) -> list[Row]:
    """Return comma-separated rows that all have one of the widths in `columns`."""
    rows: list[Row] = []
    for path in paths:
        for row in delimited_rows(path):
            width = (
                len(rows[0].cells) if rows else min(max(len(row.cells), columns[0]), columns[-1])
            )
            if len(row.cells) < width or any(row.cells[width:]):
                raise row.fault(
                    f"expected {width} comma-separated columns ({layout}), not {len(row.cells)}"
                )
            rows.append(Row(path, row.number, row.cells[:width]))
    if not rows:
        raise BadInputError(f"{paths[0]} has no rows")
    return rows
