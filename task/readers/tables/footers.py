"""Tell a note under a table, such as its source or `(400 rows)`, from the table's last rows."""

import re
from collections.abc import Sequence

from conf.validation import counted
from task.data.spellings import is_number

MOST_ROWS = 25
_PROSE = re.compile(r"[^\W\d_]{2}.*[\s:]|\s.*[^\W\d_]{2}")
_MARKED = re.compile(r"(?i)[#*†]+\s*[^\W\d_]+\s|(notes?|sources?)\s*:|\(?\d[\d,.]* rows?\b")


def footer_length(rows: Sequence[Sequence[str]], width: int) -> int:
    """Count the notes and empty rows that end `rows`, which are the last below the header.

    A row of data may have only its first cell too, so something more must set a note apart.
    """
    if width < 2:
        return 0
    start = len(rows)
    while start and (not any(rows[start - 1]) or _may_be_note(rows[start - 1], width)):
        start -= 1
    if not start:
        return 0
    is_below_numbers, is_apart = is_number(rows[start - 1][0]), False
    for place, cells in enumerate(rows[start:], start):
        is_apart |= not any(cells)
        is_alone = len(cells) == 1 or (not any(cells[1:]) and width > 2 and is_apart)
        if any(cells) and (is_alone or is_below_numbers or _MARKED.match(cells[0])):
            while not any(rows[place - 1]):
                place -= 1
            return len(rows) - place
    return 0


def footer_note(rows: Sequence[Sequence[str]]) -> str:
    filled = [", ".join(filter(None, cells)) for cells in rows if any(cells)]
    return f"Not using {counted(len(filled), 'row')} below the table, from {filled[0][:40]!r}"


def _may_be_note(cells: Sequence[str], width: int) -> bool:
    """The commas of a sentence make several cells, but not those of a row of data."""
    if _MARKED.match(cells[0]):
        return len(cells) != width or not any(cells[1:])
    return bool(_PROSE.search(cells[0])) and not any(cells[1:])
