"""Read a sheet's columns of numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conf.validation import counted
from task import mapped
from task.data.signature import Notation
from task.readers.tables.decimals import find_styles
from task.readers.tables.numerals import Numerals


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray
    """Float64, with NaN where a cell is missing."""
    notation: Notation


def read_numbers(
    columns: Sequence[Numerals], trained: Mapping[str, Notation] | None = None
) -> dict[str, Numbers]:
    """Read one sheet's columns together, since each helps to show the others' decimal mark."""
    if not columns:
        return {}
    styles = find_styles(columns, trained or {})
    marked = {s for column, s in zip(columns, styles, strict=True) if column.marks}
    table = mapped.joined(_values(c, s)[None] for c, s in zip(columns, styles, strict=True))
    numbers = {}
    for column, style, values in zip(columns, styles, table, strict=True):
        is_comma = style == "comma" or (not column.marks and marked == {"comma"})
        notation = Notation(
            decimal="comma" if is_comma else "point",
            marks=column.marks,
            delimiter=column.sheet.delimiter,
            unit="" if column.title in column.sheet.scales else column.unit,
        )
        numbers[column.title] = Numbers(values, notation)
    return numbers


def _values(column: Numerals, style: str) -> np.ndarray:
    values = column.values(style)
    if column.unit:
        _check_bare(column, values)
    if column.limits:
        column.sheet.notes.append(
            f"Column '{column.title}' has {counted(column.limits, 'value')} beyond a limit, "
            "written with < or >. Each is read as that limit"
        )
    scale = column.sheet.scales.get(column.title)
    return values * scale[0] + scale[1] if scale else values


def _check_bare(column: Numerals, values: np.ndarray) -> None:
    """A spreadsheet stores 84% as 0.84, so a small number with no sign could be either."""
    sheet, title, sizes = column.sheet, column.title, np.abs(values)
    is_bare = column.is_bare & (sizes > 0)
    for place in np.flatnonzero(is_bare & (sizes <= 1)) if column.unit == "%" else ():
        problem = f"column '{title}' is in %, but this cell may be a share of 1; write it with a %"
        raise sheet.fault(int(place), problem, sheet.texts(title)[place].as_py())
    if is_bare.any():
        count = counted(int(is_bare.sum()), "number")
        sheet.notes.append(f"Column '{title}' has {count} with no unit, read as {column.unit}")
