"""Text in the cells of a table: for a spreadsheet, or for a terminal."""

import re
from collections.abc import Mapping, Sequence

Table = Mapping[str, Sequence[str] | Sequence[float]]
"""Columns by their titles. NaN is an empty cell."""

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r]")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return rows as text, with the first column to the left and the rest to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
