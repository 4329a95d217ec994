"""Tell the columns that point at a person from those that describe one."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.data.signature import key
from task.readers.tables.categories import is_filled
from task.readers.tables.ids import ID, PERSON, read_ids
from task.readers.tables.quality_checks import is_row_number
from task.readers.tables.sheet import Sheet
from task.readers.tables.times import has_dates

FEW_VALUES, MANY_WORDS, LONG_NUMBER, LONGER_THAN_AMOUNTS, NEARLY_ALL = 10, 6, 6, 8, 0.95
SERIAL_DATES = 36526, 51136
"""The years 2000 to 2039, as a spreadsheet stores their days."""
_PERSONAL = {
    "a name": r"((first|last|full|given|family|middle|maiden|patient|sur|fore) ?)?name|initials",
    "an address or contact": r"(.* )?(address|street|post ?code|zip( ?code)?|e ?mail|(tele)?phone"
    r"|mobile|fax|latitude|longitude)( (no|nr|number|\d))?",
    "an identifier": r"(.* )?(ssn|mrn|uuid|passport|(nhs|chi|record|case|account|insurance"
    r"|accession|social security) ?(no|nr|num|number))",
    "exact dates": r"(.* )?(dob|dod|date|birth ?(date|day)|timestamp)( .*)?",
}
_NUMBER = r"^[-+<>]?[\d.,]*\d([eE][-+]?\d+)?$"
_WHOLE = r"^(\d+|[1-9]\d{0,2}(,\d{3})+|[1-9]\d{0,2}([. -]\d{3,4}){2,})([.,]0)?$"
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"


def repeating_id(sheet: Sheet) -> str | None:
    """Return the title of a column that is named like a person's id, and repeats."""
    for name, title in sheet.titles.items():
        is_named = name == "id" or PERSON.fullmatch(name)
        codes = read_ids([sheet], name, None) if is_named else None
        if codes is not None and 2 * np.bincount(codes).max() <= len(codes):  # or it is a filler
            return title
    return None


def what_identifies(sheet: Sheet, title: str) -> str | None:
    """Return what the column seems to hold, if that could identify someone."""
    words = key(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", title))
    if PERSON.fullmatch(key(title)) or ID.fullmatch(title):
        return "an identifier"
    for kind, pattern in _PERSONAL.items():
        if re.fullmatch(pattern, words):
            return kind
    if has_dates(sheet, title):
        return "exact dates"
    cells = sheet.texts(title).filter(is_filled(sheet, title))
    distinct = pc.unique(cells)
    if len(distinct) <= FEW_VALUES and not _is_prose(distinct):
        return None
    if pc.all(pc.match_substring_regex(cells, _COMPACT_DATE)).as_py():
        return "exact dates"
    if 2 * pc.match_substring_regex(cells, _NUMBER).true_count < len(cells):
        is_own = 2 * len(distinct) > len(cells) and not _are_amounts(cells)
        return ("free text" if _is_prose(distinct) else "names or codes") if is_own else None
    return _what_whole_numbers_are(title, cells)


def _what_whole_numbers_are(title: str, cells: pa.Array) -> str | None:
    """A spreadsheet may have given them separators or `.0`, and a total under them."""
    whole = cells.filter(pc.match_substring_regex(cells, _WHOLE))
    if len(whole) < NEARLY_ALL * len(cells):
        return None
    whole = pc.replace_substring_regex(whole, r"[.,]0$|\D", "")
    numbers, digits = np.array(whole, float), np.asarray(pc.utf8_length(whole))
    if np.mean((numbers >= SERIAL_DATES[0]) & (numbers < SERIAL_DATES[1])) >= NEARLY_ALL:
        return "exact dates"
    usual, is_unique = np.bincount(digits).argmax(), len(pc.unique(whole)) == len(whole)
    is_long = usual >= (LONG_NUMBER if is_unique else LONGER_THAN_AMOUNTS)
    is_code = is_long and np.mean(digits == usual) >= NEARLY_ALL
    return "an identifier" if is_code or (is_unique and is_row_number(title, numbers)) else None


def _is_prose(cells: pa.Array) -> bool:
    return bool(len(cells)) and pc.mean(pc.count_substring(cells, " ")).as_py() + 1 >= MANY_WORDS


def _are_amounts(cells: pa.Array) -> bool:
    amounts = pc.match_substring_regex(cells, r"^[-+$€£<>]?[\d.,]*\d ?[\pL%°/]{0,8}$")
    return bool(2 * amounts.true_count > len(cells))
