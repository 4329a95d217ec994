"""Read a column of names as codes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from conf.errors import BadInputError
from conf.validation import counted
from task.data.spellings import Spellings, is_number
from task.readers.tables.sheet import Sheet
from task.readers.tables.sheets import Sheets, every

MAX_CATEGORIES = 1000
FEW_CATEGORIES = 30


def names(cells: Any) -> Any:
    """Return cells as names, where 1.0 and 1,0 are 1, and 2,5 is 2.5."""
    cells = pc.replace_substring_regex(cells, r"^(-?\d+)[.,]0{1,2}$", r"\1")
    cells = pc.replace_substring_regex(cells, r"^(-?\d+),(\d{1,2})$", r"\1.\2")
    return pc.utf8_normalize(cells, "NFC")


def find_categories(sheets: Sheets, title: str, is_listed: bool) -> list[str]:
    """`is_listed` is whether task.categories names the column."""
    first, reading = sheets["train"][0], sheets["train"][0].reading
    found = {name for sheet in sheets["train"] for name in _distinct(sheet, title)[0]}
    others = {name for sheet in sheets.get("test", []) for name in _distinct(sheet, title)[0]}
    filled = (found | others).difference(reading.marks.numbers)
    is_coded = all(map(is_number, filled)) if filled else found <= {"na", *reading.marks.names}
    marks = reading.marks.numbers if is_coded else reading.marks.names
    found.difference_update(marks)
    trained = Spellings(sorted(found))
    found.update(n for n in others if trained.find(n) is None)
    found.difference_update(marks)
    rows = sum(map(len, every(sheets)))
    if len(found) > MAX_CATEGORIES or (
        not is_listed and len(found) > max(FEW_CATEGORIES, rows / 2)
    ):
        raise BadInputError(
            f"{first.source}: column '{title}' has {len(found):,} different values in {rows:,} "
            f"rows, like an identifier or a date; add \"task.ignore=['{title}']\", or name it in "
            f"task.id or task.time. A column in task.categories may have up to {MAX_CATEGORIES:,}"
        )
    if unseen := sorted(found.difference(trained.names)):
        first.notes.append(
            f"Column '{title}' has {counted(len(unseen), 'value')} in the test data alone, such "
            f"as {unseen[0][:40]!r}, which the model takes as missing"
        )
    return sorted(found)


def as_typed(sheets: Sheets, title: str) -> list[str]:
    """Return each name in the case that most of its cells have."""
    rows = Counter[str]()
    for sheet in every(sheets):
        counts = pc.value_counts(sheet.texts(title))
        found = names(counts.field("values")).to_pylist()
        for name, count in zip(found, counts.field("counts").to_pylist(), strict=True):
            rows[name] += count
    return [*{name.lower(): name for name, _ in reversed(rows.most_common())}.values()]


def read_codes(
    sheet: Sheet, title: str, categories: Sequence[str], is_declared: bool = False
) -> np.ndarray:
    """Return each cell's place among the categories, with NaN where it is missing or unknown."""
    found, places = _distinct(sheet, title, categories)
    known, marks = Spellings(categories), sheet.reading.marks.numbers
    codes = np.array([known.find(name) for name in found], np.float64)
    is_unknown = np.isnan(codes) & [name not in marks for name in found]
    if count := int(is_unknown[places].sum()):
        unknown = "task.schema does not list" if is_declared else "training did not see"
        sheet.notes.append(
            f"Column '{title}' has {counted(count, 'cell')} with a value that {unknown}, "
            f"such as {found[is_unknown.argmax()][:40]!r}, which the model takes as missing"
        )
        if is_declared:
            rows = np.bincount(places, minlength=len(found))
            sheet.as_written[title] = commonest(found, np.where(np.isin(found, [*marks]), 0, rows))
    return codes[places]


def read_folded_codes(sheet: Sheet, title: str, categories: Sequence[str]) -> np.ndarray:
    """The last category holds every value that is not listed."""
    codes = read_codes(replace(sheet, notes=[]), title, categories)
    return np.where(np.isnan(codes) & is_filled(sheet, title), len(categories) - 1, codes)


def commonest(found: Sequence[str], rows: np.ndarray) -> dict[str, int]:
    counts = Counter[str]()
    for name, count in zip(found, rows.tolist(), strict=True):
        counts[name] += count
    return dict((+counts).most_common(FEW_CATEGORIES))


def is_filled(sheet: Sheet, title: str) -> np.ndarray:
    coded, marks = pc.dictionary_encode(sheet.texts(title)), sheet.reading.marks.numbers
    found = pc.utf8_lower(names(coded.dictionary)).to_pylist()
    return np.array([name not in marks for name in found], bool)[np.asarray(coded.indices)]


def _distinct(sheet: Sheet, title: str, known: Sequence[str] = ()) -> tuple[list[str], np.ndarray]:
    """Return a column's names in lower case, and each cell's place among them."""
    coded = pc.dictionary_encode(sheet.texts(title))
    found = pc.utf8_lower(names(coded.dictionary)).to_pylist()
    if any(name.startswith("#") and name not in known for name in found):
        sheet.refuse_errors(title)
    return found, np.asarray(coded.indices)
