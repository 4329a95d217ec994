"""Tell quoting from stray quotation marks, which make one cell of all the rows between them."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task import mapped
from task.readers.tables.sheet import fault

MOST = 0.8
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")


class Quoting(enum.Enum):
    NONE = "quotation marks are text"
    REGULAR = "as RFC 4180 has it"
    PADDED = "with spaces around quoted cells"
    BROKEN = "a quoted cell does not end, or text follows it"


def find_quoting(text: memoryview, delimiter: str) -> Quoting:
    """pyarrow takes any quotes without a word, so they are checked before it sees them."""
    content = np.frombuffer(text, np.uint8)
    if not any((content[block] == ord('"')).any() for block in mapped.blocks(content)):
        return Quoting.NONE
    mark, ends = rf"\x{ord(delimiter):02x}", pa.py_buffer(np.array([0, len(text)], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(text)])
    inside, padding = '([^"]|"")*', " *"
    if delimiter == "\t":  # which is often written with no quoting at all
        inside, padding = r'(([^"\t]|"")*|([^"\n]|"")*)', ""
    bare = rf' *([^ "{mark}\r\n][^{mark}\r\n]*)?'
    for quoting, before in ((Quoting.REGULAR, ""), (Quoting.PADDED, " *")):
        cell = f'({before}"{inside}"{padding}|{bare})'
        if pc.match_substring_regex(whole, rf"\A{cell}([{mark}\r\n]{cell})*\z").true_count:
            return quoting
    return Quoting.NONE if delimiter == "\t" else Quoting.BROKEN


def refuse_swallowed_rows(
    source: object, columns: Sequence[Any], numbers: Sequence[int] | np.ndarray, delimiter: str
) -> list[str]:
    """Refuse a cell whose lines are rows of the table. Return a note if it cannot be told."""
    known = functools.cache(lambda n: set(pc.unique(columns[n]).to_pylist()) - {""})
    for place, cells in enumerate(columns):
        mapped.release()
        breaks = np.maximum(*(np.asarray(pc.count_substring(cells, end)) for end in "\r\n"))
        if not breaks.any():
            continue
        if len(columns) == 1:
            number = numbers[int(breaks.argmax())]
            return [f"Row {number} is one quoted cell of {breaks.max() + 1:,} lines"]
        marks = np.asarray(pc.count_substring(cells, delimiter))
        for row in np.flatnonzero((breaks > 0) & (marks >= len(columns) - 1)):
            lines = [line.split(delimiter) for line in cells[row].as_py().splitlines() if line]
            if _are_rows(lines, place, len(columns), known):
                raise fault(
                    source,
                    int(numbers[int(row)]),
                    f'a stray " joins it and the next {breaks[row]:,} lines into one row; '
                    'remove the mark, or write it as "" within a quoted cell',
                )
    return []


def _are_rows(lines: list[list[str]], place: int, width: int, known: Any) -> bool:
    """Whether the lines of a cell in column `place` have the table's shape and its values."""
    pieces = [dict(enumerate(lines[0], start=place)), *(dict(enumerate(p)) for p in lines[1:])]
    ends = [width] * (len(lines) - 1) + [place + 1]
    if np.mean([max(p) + 1 == end for p, end in zip(pieces, ends, strict=True)]) < MOST:
        return False
    for other in set(range(width)) - {place}:
        cells = [piece[other].strip() for piece in pieces if other in piece]
        is_numeric = any(map(_NUMBER.fullmatch, known(other)))
        alike = [c in known(other) or bool(is_numeric and _NUMBER.fullmatch(c)) for c in cells]
        if cells and np.mean(alike) >= MOST:
            return True
    # Prose has a space after its commas, or a line's end.
    return len(lines) > 3 and all(cell[:1].strip() for line in lines for cell in line[1:])
