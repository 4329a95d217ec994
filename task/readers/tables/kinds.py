"""Decide whether a column holds numbers or names."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from conf.errors import BadInputError
from conf.validation import counted
from task.readers.tables.numerals import LIMIT, Numerals
from task.readers.tables.sheet import Sheet

FEW_AMOUNTS = 5
"""Up to this many different amounts, such as 5 mg and 10 mg, may be meant as categories."""
MANY_AMOUNTS = 30
# Also amounts such as "$5", "12 %", "(3)" or "inf", which are meant as numbers.
_NUMBER_LIKE = r"(?i)^[-+−($€£¥\s]*(\d[\d.,'\s\pZ]*(e[-+]?\d+)?|[.,]\d+|inf(inity)?)[%$€£¥)\s\pZ]*$"  # noqa: RUF001
_AMOUNT = (
    r"^[-+]?(?P<before>[$€£¥]?)\pZ*[-+]?(?:\d[\d.,'\pZ]*|[.,]\d+)(?:[eE][-+]?\d+)?\pZ*"
    r"(?P<after>|[-%‰$€£¥]|[\pL°][\pL°/%²³.]{0,15}[23]?)$"
)
_ORDINALS = {"st", "nd", "rd", "th"}


def find_numerals(sheets: Sequence[Sheet], title: str, is_sure: bool = False) -> list[Numerals]:
    """Return the column in each sheet, or nothing if it holds names.

    The majority decides, so that a few typing errors are reported and not made categories.
    """
    columns = [Numerals(sheet, title, takes_limits=False) for sheet in sheets]
    if all(column.simple is not None for column in columns):
        return columns
    found = pc.value_counts(pa.chunked_array([column.cells.drop_null() for column in columns]))
    cells, counts = found.field("values"), found.field("counts")
    if any(column.limits for column in columns):
        # Beside few numbers, as in <50, 50-70 and >70, they are the names of ranges.
        is_limit = pc.match_substring_regex(cells, LIMIT)
        others = cells.filter(pc.invert(is_limit))
        numbers = pc.match_substring_regex(others, _AMOUNT).true_count
        numbers += len({value for column in columns for value in column.stored()})
        is_rare = 2 * sum(column.limits for column in columns) <= sum(map(len, sheets))
        if is_sure or numbers > FEW_AMOUNTS or (is_rare and numbers >= max(1, len(others))):
            columns = [Numerals(sheet, title) for sheet in sheets]
            found = pc.value_counts(pa.chunked_array([c.cells.drop_null() for c in columns]))
            cells, counts = found.field("values"), found.field("counts")
    alike = pc.sum(counts.filter(pc.match_substring_regex(cells, _NUMBER_LIKE))).as_py() or 0
    stored = [value for column in columns for value in column.stored()]
    is_numeric = is_sure or 2 * alike + len(stored) >= (pc.sum(counts).as_py() or 0)
    if not (is_numeric or stored or pc.match_substring_regex(cells, r"\d").true_count):
        return []  # without compiling _AMOUNT, which takes longer than reading a small file

    parts = pc.extract_regex(cells, _AMOUNT)
    amounts, words = parts.drop_null(), cells.filter(parts.is_null())
    signs = (amounts.field(side).to_pylist() for side in ("before", "after"))
    units = Counter((before + after).lower() for before, after in zip(*signs, strict=True))
    del units[""]
    if units.keys() & _ORDINALS and not is_numeric:
        return []
    if len(units) == 1 and "-" not in units and (is_numeric or not len(words)):
        [(unit, count)] = units.items()
        if unit == "%" or count > FEW_AMOUNTS:
            return [Numerals(sheet, title, unit) for sheet in sheets]
    if is_numeric:
        return columns
    distinct = len(amounts) + len(set(stored))
    if distinct > max(len(words), FEW_AMOUNTS) or (len(units) == 1 and not len(words)):
        _doubt(sheets[0], title, distinct, words[:3].to_pylist() or list(units)[:3], len(words))
    return []


def _doubt(sheet: Sheet, title: str, amounts: int, texts: list[str], words: int) -> None:
    """Speak up where numbers are about to become categories."""
    sheet.refuse_errors(title)
    advice = "add the text to task.missing" if words else "remove the units"
    advice = f"If they are numbers, {advice}; if not, list the column in task.categories"
    found = ", ".join(repr(text[:40]) for text in texts)
    if amounts > MANY_AMOUNTS and words <= FEW_AMOUNTS:
        error = BadInputError(
            f"{sheet.source}: column '{title}' has {amounts:,} different numbers, and text. "
            + advice
        )
        error.add_note(f"found {found}")
        raise error
    sheet.notes.append(
        f"Column '{title}' is read as categories, though it has {counted(amounts, 'number')} "
        f"beside {found}. {advice}"
    )
