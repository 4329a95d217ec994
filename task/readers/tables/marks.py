"""What people and programs write in a cell that has no value. All of it is in lower case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

_NEVER_NAMES = (
    *("", "?", "??", "n/a", "n.a.", "n.a", "n. a.", "nan", "-nan", "null", "\\n", "—", "–"),  # noqa: RUF001
    *("<na>", "<null>", "(null)", "[null]", "(blank)", "(empty)"),
    *("#n/a", "#na", "#nv", "#n/d", "#n/b", "#null!"),
)
# These may also be names: North America, no insurance, a negative test.
_MAYBE_NAMES = (
    *("na", "none", "-", "--", "---", "−", ".", "..", "...", "…"),  # noqa: RUF001
    *("missing", "unknown", "undefined", "not available", "not applicable"),
)

NOT_COMPUTED = "#FORMULA!"
"""Stands in for a formula whose value the workbook does not hold."""
SPREADSHEET_ERRORS = (
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!", "#ERROR!"),
    NOT_COMPUTED,
)


@dataclass(frozen=True)
class Marks:
    """The marks of a missing value, in each kind of column."""

    numbers: Sequence[str] = _NEVER_NAMES + _MAYBE_NAMES
    names: Sequence[str] = _NEVER_NAMES
    labels: Sequence[str] = _NEVER_NAMES

    @classmethod
    def given(cls, marks: Sequence[str]) -> Self:
        lowered = ("", *(mark.strip().lower() for mark in marks))
        return cls(lowered, lowered, lowered)
