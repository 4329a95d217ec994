"""Decide whether a file's numbers have a decimal point or a decimal comma.

Only a cell such as 1.250 or 1,250 can be read in two ways. In training, the file's other cells
decide. In predicting, a row must not get one answer alone and another among other rows, so they
decide only where the row alone would be refused.
"""

from collections.abc import Mapping, Sequence

from conf.errors import BadInputError
from task.data.signature import Notation
from task.readers.tables.numerals import MARKS, Numerals

_OTHER = {"point": "comma", "comma": "point"}
_SET_IT = "set task.decimal=point or task.decimal=comma"


def find_styles(columns: Sequence[Numerals], trained: Mapping[str, Notation]) -> list[str]:
    """Return `point` or `comma` for each of one sheet's columns of numbers."""
    if not columns:
        return []
    sheet = columns[0].sheet
    setting = sheet.reading.decimal
    if setting != "auto":
        for column in columns:
            _check_setting(column, columns, trained.get(column.title))
        return [setting] * len(columns)
    is_usual = sheet.delimiter != ";" and all(n.decimal == "point" for n in trained.values())
    is_usual &= bool(trained) or not sheet.reading.is_new
    if is_usual and not any("," in column.marks for column in columns):
        return ["point"] * len(columns)
    shown = {style for style in MARKS if any(column.shows(style) for column in columns)}
    if not shown and any(value % 1 for column in columns for value in column.stored()):
        shown = {"point"}  # text among stored numbers says little of itself, so this is shown
        for column in columns:
            if (place := column.first_doubtful(",")) is not None:
                _note_point(column, place)
    return [_style(column, shown, trained.get(column.title)) for column in columns]


def _style(column: Numerals, in_file: set[str], trained: Notation | None) -> str:
    shown = [style for style in in_file if column.shows(style)] or list(in_file)
    if len(shown) > 1 and column.shows("point"):  # the fewer cells are the faulty ones
        return max(MARKS, key=column.fitting)
    style = shown[0] if len(shown) == 1 else None
    delimiter = column.sheet.delimiter
    for mark in column.marks:
        alone = _alone(mark, delimiter, trained or Notation())
        if style and (alone in (style, None) or not trained):
            continue
        if (place := column.first_doubtful(mark)) is None:
            continue
        if style and alone:
            raise _doubt(column, place, f"; training and the other cells disagree, so {_SET_IT}")
        if not alone or shown:
            raise _doubt(column, place, f"; {_SET_IT}")
        if not trained and column.sheet.reading.is_new and delimiter not in (",", ""):
            _note_point(column, place)
        style = alone
    return style or "point"


def _alone(mark: str, delimiter: str, trained: Notation) -> str | None:
    """Return how 1.250 or 1,250 is read with no other row to go by, if there is a safe way."""
    if mark in trained.marks and delimiter == trained.delimiter:
        return trained.decimal
    if mark == ",":
        return None
    if trained.decimal == "comma":
        is_other_kind = delimiter == "," != trained.delimiter
        return "point" if is_other_kind and mark not in trained.marks else None
    return None if delimiter == ";" else "point"  # semicolons suggest that a point groups digits


def _check_setting(column: Numerals, columns: Sequence[Numerals], trained: Notation | None) -> None:
    """A run's task.decimal may not suit a new file of another kind."""
    sheet = column.sheet
    style = sheet.reading.decimal
    is_other_kind = sheet.delimiter != trained.delimiter if trained else sheet.reading.is_new
    if not is_other_kind or sheet.delimiter != {"comma": ",", "point": ";"}[style]:
        return
    place = column.first_doubtful(MARKS[style][1])
    if place is not None and not any(other.shows(style) for other in columns):
        advice = f"set task.decimal={_OTHER[style]}, or remove the thousands separators"
        raise _doubt(column, place, f"; task.decimal={style} is unlike this file, so {advice}")


def _note_point(column: Numerals, place: int) -> None:
    column.sheet.notes.append(
        f"In column '{column.title}', {column.cells[place].as_py()!r} is read with the point as "
        "the decimal mark; if that is the comma, set task.decimal=comma"
    )


def _doubt(column: Numerals, place: int, advice: str) -> BadInputError:
    problem = f"column '{column.title}' could have a decimal mark or a thousands separator{advice}"
    return column.sheet.fault(place, problem, column.cells[place].as_py())
