"""Put cells in the one form that the spellings of a value share, such as -9 for -9.0."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from task.readers.tables.sheet import Sheet

_EXPONENT = r"^-?\d+([.,]\d+)?e[-+]?\d{1,2}$"


def comparable(sheet: Sheet, cells: Any) -> Any:
    decimal = sheet.reading.decimal
    return _comparable(cells, decimal == "comma" or (decimal == "auto" and sheet.delimiter == ";"))


def comparable_values(values: Sequence[str]) -> Any:
    """A rule's own numbers have a decimal point."""
    return _comparable(pa.array([value.strip() for value in values], "large_string"), False)


def _comparable(cells: Any, is_comma: bool) -> Any:
    cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKC"))
    cells = pc.replace_substring_regex(cells, r"[\s\pZ]+", " ")
    cells = pc.replace_substring_regex(cells, r"^−", "-")  # noqa: RUF001
    if (has_exponent := pc.match_substring_regex(cells, _EXPONENT)).true_count:
        numbers = pc.replace_substring(pc.if_else(has_exponent, cells, None), ",", ".")
        cells = pc.coalesce(numbers.cast(pa.float64()).cast(cells.type), cells)
    # Before three digits, the mark that is not the file's decimal one separates thousands.
    decimals = rf"(?:{',' if is_comma else '[.]'}(\d{{3}})|[.,](\d{{1,2}}|\d{{4,}}))"
    cells = pc.replace_substring_regex(cells, rf"^(-?\d+){decimals}$", r"\1_\2\3")
    cells = pc.replace_substring_regex(cells, r"^(-?\d+)_0+$", r"\1")
    return pc.replace_substring_regex(cells, r"^(-?\d+)_(\d*[1-9])0*$", r"\1.\2")
