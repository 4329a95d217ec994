"""Lists and objects within one cell."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

_WHOLE = re.compile(r"(\d+)\.0+")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def parsed(cell: str) -> Any:
    """Return the list or object that JSON or pandas has written, or else the text."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def labels_in(cell: str) -> list[str]:
    """Return the names in a list, or between commas, semicolons or bars."""
    if cell.startswith("{") and cell.endswith("}"):  # PostgreSQL's arrays, and Python's sets
        cell = f"[{cell[1:-1]}]"
    if re.fullmatch(rf"\[{_QUOTED}(\s+{_QUOTED})+\]", cell):  # as NumPy prints texts
        cell = f"[{', '.join(re.findall(_QUOTED, cell))}]"
    if re.fullmatch(r"\[?\s*\d+(\s+\d+)+\s*\]?", cell):  # as NumPy prints numbers
        names = re.findall(r"\d+", cell)
    elif not isinstance(names := parsed(cell), list):
        names = re.split("[,;|]", cell.removeprefix("[").removesuffix("]"))
    tidy = (unicodedata.normalize("NFC", str(name)).strip() for name in names)
    return [whole[1] if (whole := _WHOLE.fullmatch(name)) else name for name in tidy if name]


def as_cell(labels: list[str]) -> str:
    return json.dumps(sorted(set(labels)))
