"""Text that is written into a spreadsheet's cell."""

import re
from collections.abc import Mapping, Sequence

Table = Mapping[str, Sequence[str] | Sequence[float]]
"""Columns by their titles. NaN is an empty cell."""

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r]")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
