"""Text that is written into a spreadsheet's cell."""

import re

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r]")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
