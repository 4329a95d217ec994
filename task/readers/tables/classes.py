"""Read a column of labels, sites or groups as its distinct names, and a code for each row."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.errors import BadInputError
from conf.validation import counted
from task.data.signature import find_twins, key, sort_classes
from task.data.spellings import Spellings, common_spellings, is_number, is_truth, same_number
from task.readers.tables.categories import names
from task.readers.tables.marks import Marks
from task.readers.tables.sheet import Sheet, first, is_among

MAX_CLASSES = 10_000
MAX_ROWS_BY_CLASSES = 2**31
"""A model gives a number for each held-out row and each class, all at once."""

Coded = tuple[list[str], list[np.ndarray]]


def read_names(sheets: Sequence[Sheet], title: str) -> Coded:
    columns = [pc.dictionary_encode(sheet.texts(title)) for sheet in sheets]
    return _coded(sheets, title, columns, [names(c.dictionary).to_pylist() for c in columns], [""])


def read_classes(sheets: Sequence[Sheet], title: str, is_event: bool) -> Coded:
    """Labels stay as they are typed. With `is_event`, they will become two classes."""
    reading = sheets[0].reading
    columns = [pc.dictionary_encode(sheet.texts(title)) for sheet in sheets]
    found = [pc.utf8_normalize(column.dictionary, "NFC").to_pylist() for column in columns]
    found = _spelt_alike(sheets[0], found)
    marks = [*reading.marks.labels, *doubtful_marks(sheets[0], set().union(*found))]
    classes, codes = _coded(sheets, title, columns, found, marks)
    if not is_event:
        _check_classes(sheets, classes, title)
    return classes, codes


def as_event(
    sheet: Sheet, classes: list[str], positive: Sequence[str], is_site: bool
) -> tuple[np.ndarray, list[str]]:
    """Return 1 for each class that is the event, and the positive labels that do not occur."""
    keys, is_event, lacking = np.array([*map(key, classes)]), np.zeros(len(classes), bool), []
    spellings = Spellings(sorted(set(keys.tolist())))
    for label in positive:
        if (place := spellings.find(key(label))) is None:
            lacking.append(label)
        else:
            is_event |= keys == spellings.names[place]
    if lacking and not is_site:
        error = BadInputError(
            f"task.positive={lacking[0]} occurs nowhere in column '{sheet.reading.label}'"
            + ("; write several labels as [A,B]" if "," in lacking[0] else "")
        )
        error.add_note("it has " + ", ".join(name[:40] for name in classes[:20]))
        raise error
    events = {same_number(name) for name in keys[is_event]}
    for name in (name for name in keys[~is_event].tolist() if same_number(name) in events):
        sheet.notes.append(
            f"The label {name!r} is not the event; if it is, add it to task.positive"
        )
    return is_event.astype(np.int64), lacking


def _coded(
    sheets: Sequence[Sheet],
    title: str,
    columns: Sequence[Any],
    found: Sequence[list[str]],
    marks: Collection[str],
) -> Coded:
    """`found` names each entry in the dictionaries of the `columns`."""
    for sheet, column, own in zip(sheets, columns, found, strict=True):
        if any(name.startswith("#") for name in own):
            sheet.refuse_errors(title)
        lowered = pc.utf8_lower(pa.array(own, pa.large_string()))
        if (place := first(is_among(lowered, marks).take(column.indices))) is not None:
            error = sheet.fault(place, f"column '{title}' is empty", column[place].as_py() or None)
            if column[place].as_py():
                error.add_note("if that is a name, set task.missing to the marks that are not")
            raise error
    ordered = sort_classes(set().union(*found))
    codes = {name: code for code, name in enumerate(ordered)}
    return ordered, [
        np.array([codes[name] for name in own], np.int64)[np.asarray(column.indices)]
        for column, own in zip(columns, found, strict=True)
    ]


def _spelt_alike(sheet: Sheet, found: list[list[str]]) -> list[list[str]]:
    renamed = common_spellings(found)
    for name in list(renamed)[:1]:
        sheet.notes.append(
            f"The files' labels {name!r} and {renamed[name]!r} are read as one class"
        )
    return [[renamed.get(name, name) for name in own] for own in found]


def doubtful_marks(sheet: Sheet, labels: set[str]) -> list[str]:
    """NA is a name beside EU or Asia, and a missing label beside 0, yes or benign."""
    marks = sheet.reading.marks
    doubtful = sorted(
        n for n in labels if n.lower() in marks.numbers and n.lower() not in marks.labels
    )
    others = [name for name in labels if name.lower() not in marks.numbers]
    if marks != Marks() or not doubtful:
        return []
    is_coded = bool(others) and all(is_number(name) or is_truth(name) for name in others)
    has_names = not others or (not is_coded and any(name[0].isupper() for name in others))
    for name in doubtful:
        if name.lower() == "na" and not has_names:
            return ["na"]
        if name.lower() == "na" or is_coded:
            sheet.notes.append(f"The label {name!r} is read as a class, not as a missing value")
    return []


def _check_classes(sheets: Sequence[Sheet], classes: list[str], title: str) -> None:
    rows, advice = sum(map(len, sheets)), "to predict a number, set task.target=number"
    if len(classes) > MAX_CLASSES:
        raise BadInputError(
            f"column '{title}' has {len(classes):,} values, and the limit is {MAX_CLASSES:,} "
            f"classes; {advice}"
        )
    if rows * len(classes) > MAX_ROWS_BY_CLASSES:
        raise BadInputError(
            f"column '{title}' has {len(classes):,} values in {counted(rows, 'row')}, and the "
            f"limit on classes times rows is {MAX_ROWS_BY_CLASSES:,}; {advice}"
        )
    refuse_twins(classes, f"column '{title}'")


def refuse_twins(labels: list[str], where: str) -> None:
    if twins := find_twins(labels):
        error = BadInputError(f"two labels in {where} differ only in case or spacing")
        error.add_note(f"found {twins[0][:40]!r} and {twins[1][:40]!r}")
        raise error
