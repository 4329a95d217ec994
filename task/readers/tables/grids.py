"""Turn the rows below a header into a sheet."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.validation import counted
from task.readers.tables.headers import Header
from task.readers.tables.rows import Row, sort_empty_rows
from task.readers.tables.sheet import Reading, Sheet, fault, make_sheet
from task.readers.tables.spilling import columns_of, spilled

CHUNK_CELLS = 500_000


@dataclass(frozen=True)
class Grid:
    """Columns of stripped text, one for each of the header's cells."""

    columns: list[Any]
    numbers: np.ndarray

    @classmethod
    def of_rows(cls, rows: Iterator[Row], header: Header) -> Self:
        """Refuses a row of another width, unless only empty cells make the difference."""
        width, numbers = len(header.titles), [np.zeros(0, np.int64)]
        named = max(place for place, title in enumerate(header.titles, start=1) if title)

        def batches() -> Iterator[Any]:
            while chunk := list(itertools.islice(rows, CHUNK_CELLS // width + 1)):
                for row in (row for row in chunk if len(row.cells) != width):
                    if any(row.cells) and (len(row.cells) < named or any(row.cells[width:])):
                        raise _ragged(row, width)
                    row.cells.extend([""] * (width - len(row.cells)))
                numbers.append(np.array([row.number for row in chunk], np.int64))
                cells = itertools.islice(zip(*(row.cells for row in chunk), strict=False), width)
                yield pa.record_batch([pa.array(c, pa.large_string()) for c in cells], [""] * width)

        return cls(spilled(columns_of(batches(), width)), np.concatenate(numbers))

    def rows_like(self, cells: Sequence[str]) -> np.ndarray:
        places = np.flatnonzero(np.asarray(pc.equal(self.columns[0], cells[0])))
        for column, cell in zip(self.columns[1:], cells[1:], strict=False):
            if len(places):
                places = places[np.asarray(pc.equal(column.take(places), cell))]
        return places

    def empty_rows(self) -> np.ndarray:
        return self.rows_like([""] * len(self.columns))

    def sheet(
        self,
        path: Path,
        header: Header,
        reading: Reading,
        delimiter: str = "",
        typed: Sequence[np.ndarray] = (),
    ) -> Sheet:
        for place in self.rows_like(header.titles):
            raise fault(path, self.numbers[place], "it repeats the header")
        columns, numbers, empty = self.columns, self.numbers, self.empty_rows()
        dropped, notes = sort_empty_rows(numbers, empty) if reading.is_new else (empty, [])
        if len(dropped):
            kept = np.delete(np.arange(len(numbers)), dropped)
            columns, numbers = spilled(column.take(kept) for column in columns), numbers[kept]
            typed = [flags[kept] for flags in typed]
        sheet = make_sheet(path, header.titles, columns, numbers, reading, delimiter, typed)
        sheet.notes.extend([*header.notes, *notes])
        return sheet


def _ragged(row: Row, width: int) -> Exception:
    problem = f"it has {counted(len(row.cells), 'cell')}, but the header has {width}"
    if any("\n" in cell for cell in row.cells):
        problem += '; a stray " may have joined it to the lines below'
    elif len(row.cells) == 1:
        problem += "; if it is a note, delete it"
    return row.fault(problem)
