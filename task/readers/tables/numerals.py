"""One column of text that is meant as numbers, before its decimal mark is known."""

import contextlib
import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.data.spellings import FALSE, TRUE
from task.readers.tables.sheet import Sheet, first, is_among

LARGEST = 1e30
SAMPLE = 64
MARKS = {"point": (".", ","), "comma": (",", ".")}
"""Each style's decimal mark and thousands separator."""
_PATTERNS = {
    style: rf"^[+-]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?$"
    for style, (mark, group) in MARKS.items()
}
LIMIT = r"^(?:[<>]=?|[≤≥])\pZ*(-?[.,]?\d)"
_PLAIN = b"0123456789.,eE+-"


@dataclass(frozen=True)
class _Parsed:
    cells: Any
    stored: np.ndarray
    is_bare: np.ndarray
    limits: int
    """How many cells give a limit in place of a value."""

    @functools.cached_property
    def simple(self) -> np.ndarray | None:
        with contextlib.suppress(pa.ArrowInvalid):
            is_comma = b"," in _characters(self.cells)
            return _floats(pc.replace_substring(self.cells, ",", ".") if is_comma else self.cells)
        return None


class Numerals:
    def __init__(
        self,
        sheet: Sheet,
        title: str,
        unit: str = "",
        is_binary: bool = False,
        takes_limits: bool = True,
    ) -> None:
        """`unit` may follow or precede each number. With `is_binary`, yes is 1 and no is 0.

        With `takes_limits`, a laboratory's `<1.0` is 1.0.
        """
        self.sheet, self.title, self.unit = sheet, title, unit
        self._is_binary, self._takes_limits = is_binary, takes_limits
        characters, self.limits = _characters(self.cells), self._parsed.limits
        self.marks = "".join(mark for mark in ".," if mark.encode() in characters)
        self._is_plain = _is_plain(characters)
        self.shows = functools.cache(self._shows)

    @property
    def cells(self) -> Any:
        """Text, or null where a cell is missing or is stored as a number."""
        return self._parsed.cells

    @property
    def is_bare(self) -> np.ndarray:
        """Which numbers lack the unit."""
        return self._parsed.is_bare

    @property
    def _parsed(self) -> _Parsed:
        if self not in (held := self.sheet.parsed):
            if self.sheet.is_large:
                held.clear()
            held[self] = self._parse()
        return held[self]

    def _parse(self) -> _Parsed:
        if (column := self.sheet.column(self.title)).type == pa.float64():
            values = column.to_numpy(zero_copy_only=False)
            if not np.isinf(values).any():  # which task.missing may name; else text adds nothing
                blank = pa.nulls(len(values), pa.large_string())
                return _Parsed(blank, values, np.full(len(values), bool(self.unit)), 0)
        cells, stored = self._without_stored(self._without_missing(self.sheet.texts(self.title)))
        is_bare, limits = np.zeros(len(cells), bool), 0
        is_plain = _is_plain(characters := _characters(cells))
        if not is_plain and any(sign.encode() in characters for sign in "<>≤≥"):
            limits = pc.match_substring_regex(cells, LIMIT).true_count
            if self._takes_limits:
                cells = pc.replace_substring_regex(cells, LIMIT, r"\1")
        if self.unit:
            escaped = re.escape(self.unit)
            pattern = rf"(?i)^([-+−]?){escaped}\pZ*|\pZ*{escaped}$"  # noqa: RUF001
            cells, whole = pc.replace_substring_regex(cells, pattern, r"\1"), cells
            is_bare = np.asarray(pc.equal(cells, whole).fill_null(True))
        if not (is_plain or _is_plain(_characters(cells))):
            cells = _tidied(cells, self._is_binary)
            if b"(" in _characters(cells):  # as accountants write -3.50
                cells = pc.replace_substring_regex(cells, r"^\(([\d.,]*[.,]\d+)\)$", r"-\1")
        return _Parsed(cells, stored, is_bare, limits)

    def _without_missing(self, cells: Any) -> Any:
        lowered = cells if _is_plain(_characters(cells)) else pc.utf8_lower(cells)
        is_missing = is_among(lowered, self.sheet.reading.marks.numbers)
        return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells

    def _without_stored(self, cells: Any) -> tuple[Any, np.ndarray]:
        """Set aside what the file stores as numbers, to which task.decimal does not apply."""
        kind = self.sheet.column(self.title).type
        is_stored = self.sheet.typed.get(self.title, np.zeros(len(cells), bool))
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            is_stored = np.ones(len(cells), bool)
        if not is_stored.any():
            return cells, np.empty(0)
        return pc.if_else(is_stored, None, cells), _floats(pc.if_else(is_stored, cells, None))

    @property
    def simple(self) -> np.ndarray | None:
        """Return the values, if all cells are numbers and any mark in them can be a decimal one."""
        return self._parsed.simple if self._is_plain and len(self.marks) < 2 else None

    def stored(self) -> list[float]:
        return self._parsed.stored[~np.isnan(self._parsed.stored)].tolist()

    def fitting(self, style: str) -> int:
        return _fits(self.cells, style).true_count

    @property
    def is_readable(self) -> bool:
        """Whether one style reads every cell."""
        filled = len(self.cells) - self.cells.null_count
        return self.simple is not None or any(self.fitting(style) == filled for style in MARKS)

    def _shows(self, style: str) -> bool:
        """Whether any cell can be read in this style alone."""
        if not self.marks:
            return False
        if self.simple is not None and self.marks != MARKS[style][0]:
            return False  # a thousands separator would be the only one in its cell
        other = next(name for name in MARKS if name != style)
        parts = (self.cells[:SAMPLE], self.cells)
        return any(pc.and_not(_fits(part, style), _fits(part, other)).true_count for part in parts)

    def first_doubtful(self, mark: str) -> int | None:
        """Return the place of the first cell with this mark that either style can read."""
        if mark not in self.marks:
            return None
        pattern = rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}([eE][+-]?\d+)?$"
        return first(pc.match_substring_regex(self.cells, pattern))

    def values(self, style: str) -> np.ndarray:
        """Return float64, with NaN where a cell is missing."""
        mark, group = MARKS[style]
        values = None if group in self.marks else self.simple
        if values is None:
            if (place := first(pc.invert(_fits(self.cells, style)))) is not None:
                raise self._refusal(place, style)
            bare = pc.replace_substring(self.cells, group, "")
            values = _floats(pc.replace_substring(bare, mark, "."))
        if len(self._parsed.stored):
            values = np.where(np.isnan(values), self._parsed.stored, values)
        for huge in np.flatnonzero(np.abs(values) > LARGEST):
            raise self._refusal(int(huge), style)
        for code in self.sheet.reading.marks.numbers:
            if re.match(_PATTERNS["point"], code):  # -9 is also written -9.0
                values = np.where(values == float(code), np.nan, values)
        return values

    def _refusal(self, place: int, style: str) -> Exception:
        self.sheet.refuse_errors(self.title)
        unit = f", in {self.unit}" if self.unit else ""
        advice = "mend the cell, add it to task.missing, or list the column in task.categories"
        if any(_fits(self.cells[place : place + 1], other).true_count for other in MARKS):
            advice = "mend the cell, or see task.decimal"
        problem = f"column '{self.title}' must hold plain numbers with a decimal {style}{unit}"
        cell = self.sheet.texts(self.title)[place].as_py()
        return self.sheet.fault(place, f"{problem}; {advice}", cell)


def _characters(cells: Any) -> bytes:
    """Return all the cells' text. Searching that is far quicker than searching each cell."""
    content = (cells.drop_null() if cells.null_count else cells).buffers()[2]
    return content.to_pybytes() if content else b""


def _is_plain(characters: bytes) -> bool:
    return not characters.translate(None, _PLAIN)


def _tidied(cells: Any, is_binary: bool) -> Any:
    cells = pc.replace_substring_regex(cells, r"^[−–‐‑]|([eE])−", r"\1-")  # noqa: RUF001
    # Spaces and apostrophes can only be grouping digits, as in 1 200 or 1'200.
    cells = pc.replace_substring_regex(cells, r"[\pZ'’](\d{3})\b", r"\1")  # noqa: RUF001
    for words, digit in ((TRUE, "1"), (FALSE, "0")) if is_binary else ():
        cells = pc.replace_substring_regex(cells, f"(?i)^({'|'.join(words)})$", digit)
    return cells


def _fits(cells: Any, style: str) -> Any:
    return pc.match_substring_regex(cells, _PATTERNS[style])


def _floats(cells: Any) -> np.ndarray:
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
