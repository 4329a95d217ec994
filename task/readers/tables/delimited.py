"""CSV and TSV files.

pyarrow parses the rows below the header. It has no room for rows of several widths or for spaces
before a quote, so those files go through Python's slower `csv`, which also names a faulty row.
"""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from conf.validation import counted
from task import mapped
from task.readers.tables.decoding import read_utf8, without_last_breaks
from task.readers.tables.footers import MOST_ROWS, footer_length, footer_note
from task.readers.tables.grids import Grid
from task.readers.tables.headers import Header, find_header, likeness
from task.readers.tables.quotes import Quoting, find_quoting, refuse_swallowed_rows
from task.readers.tables.rows import HEAD_ROWS, find_delimiter, split_rows
from task.readers.tables.sheet import Reading, Sheet
from task.readers.tables.spilling import columns_of, spilled

BLOCK_BYTES, TAIL_BYTES = 2**23, 2**17


def read_delimited(path: Path, reading: Reading) -> Sheet:
    text, notes = read_utf8(path, reading.encoding)
    text = without_last_breaks(text)
    delimiter = _delimiter(text, reading)
    quoting = find_quoting(text, delimiter)
    mapped.release()
    rows = (row for row in split_rows(path, text, delimiter, quoting) if any(row.cells))
    head = list(itertools.islice(rows, HEAD_ROWS))
    header = find_header(path, head, reading)
    above = header.last.number if header.last else 0
    if footer := _footer(text, delimiter, header):
        text = without_last_breaks(text[: len(text) - sum(map(len, footer))])
        notes.append(footer_note(_cells(footer, delimiter)))
        rows = (row for row in split_rows(path, text, delimiter, quoting) if any(row.cells))
        head = list(itertools.islice(rows, HEAD_ROWS))

    grid = None
    if quoting in (Quoting.NONE, Quoting.REGULAR) and delimiter != " ":
        grid = _parse(text, delimiter, quoting, header, len(head[-1].cells))
    # pyarrow also cannot tell a blank line, which is no row, from a row of empty cells.
    if grid is None or (reading.is_new and len(grid.empty_rows())):
        rows = (
            row
            for row in itertools.islice(split_rows(path, text, delimiter, quoting), above, None)
            if len(row.cells) > 1 or any(row.cells) or len(header.titles) == 1
        )
        grid = Grid.of_rows(rows, header)
    if quoting is not Quoting.NONE:
        notes += refuse_swallowed_rows(path, grid.columns, grid.numbers, delimiter)
    sheet = grid.sheet(path, header, reading, delimiter)
    if reading.is_new and (blank := sheet.numbers[-1] - above - len(sheet)):
        notes.append(f"No answer for {counted(blank, 'blank line')} among the rows")
    sheet.notes.extend(notes)
    return sheet


def _footer(text: memoryview, delimiter: str, header: Header) -> list[bytes]:
    """Return the lines of a note under the table."""
    is_whole, above = len(text) <= TAIL_BYTES, header.last.lines if header.last else 0
    lines = bytes(text[-TAIL_BYTES:]).splitlines(keepends=True)
    lines = lines[above if is_whole else 1 :][-MOST_ROWS:]
    length = footer_length(_cells(lines, delimiter), len(header.titles))
    footer = lines[len(lines) - length :]
    # An odd mark ends a quoted cell of several lines.
    return [] if any(line.count(b'"') % 2 for line in footer) else footer


def _cells(lines: list[bytes], delimiter: str) -> list[list[str]]:
    rows = (next(csv.reader([line.decode()], delimiter=delimiter), []) for line in lines)
    return [[cell.strip() for cell in cells] or [""] for cells in rows]


def _delimiter(text: memoryview, reading: Reading) -> str:
    if not (names := reading.columns):
        return find_delimiter(
            text, lambda head: max((likeness(cells, reading.sought), len(cells)) for cells in head)
        )

    def fit(head: Sequence[list[str]]) -> tuple[int, int, int]:
        least = max(2, len(names) - reading.is_new)
        fitting = [len(cells) >= least and not any(cells[len(names) :]) for cells in head]
        named = likeness(head[0], names)[0]
        return named if 2 * named > len(head[0]) > 1 else 0, sum(fitting), min(map(len, head)) > 1

    # Decimal commas can give a row the right width by chance, and spaces are often within text.
    found = find_delimiter(text, fit, "\t;,|")
    is_spaced = len(names) > 2 and not any(mark in bytes(text[:4096]) for mark in b"\t;,|")
    return " " if is_spaced else found


def _parse(
    text: memoryview, delimiter: str, quoting: Quoting, header: Header, width: int
) -> Grid | None:
    """Return None unless every row has `width` cells, and fits the header."""
    names, last, is_quoted = [*map(str, range(width))], header.last, quoting is Quoting.REGULAR
    try:
        batches = pyarrow.csv.open_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=last.lines if last else 0,
                block_size=BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=is_quoted and '"',
                newlines_in_values=is_quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )
        columns = spilled(map(_stripped, columns_of(batches, width)))
    except pa.ArrowInvalid:
        return None
    count, rows = len(header.titles), len(columns[0])
    if any(header.titles[width:]) or any(
        pc.any(pc.not_equal(c, "")).as_py() for c in columns[count:]
    ):
        return None
    columns += [pa.repeat(pa.scalar("", pa.large_string()), rows)] * (count - width)
    return Grid(columns[:count], np.arange(rows) + (last.number if last else 0) + 1)


def _stripped(cells: Any) -> Any:
    # As signed bytes, all that is not ASCII lies below a space too.
    has_spaces = (np.frombuffer(cells.buffers()[2] or b"", np.int8) <= ord(" ")).any()
    return pc.utf8_trim_whitespace(cells) if has_spaces else cells
