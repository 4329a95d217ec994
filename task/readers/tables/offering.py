"""What a site's policy makes of its file: the columns that exist, and whose row each one is."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError, TooSmallError
from task.data import public
from task.data.signature import key
from task.objectives.lookup import objective_kind
from task.readers.tables.categories import names
from task.readers.tables.identifiers import repeating_id
from task.readers.tables.sheet import Sheet

_NUMBER = r"^[-+]?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d)?$"


def offered(sheet: Sheet, settings: schema.DataSettings) -> Sheet:
    if settings.offered is None:
        return sheet
    kept = {*map(key, settings.offered)}
    if not settings.person and (title := repeating_id(sheet)) and key(title) not in kept:
        raise BadInputError(
            f"column '{title}' looks like a person's id, and repeats. To count people and keep "
            f'their rows together, add policy.person = "{title}" to node.toml'
        )
    held: dict[str, Any] = {
        field: {name: value for name, value in getattr(sheet, field).items() if name in kept}
        for field in ("columns", "titles", "typed", "scales", "labelled")
    }
    return replace(sheet, **held)


def read_people(sheets: Sequence[Sheet], title: str) -> np.ndarray:
    """Return a code for each row's person. The rows that name nobody count as one."""
    cells = pa.chunked_array([names(sheet.texts(title)) for sheet in sheets]).combine_chunks()
    return np.array(pc.dictionary_encode(pc.utf8_lower(cells)).indices, np.int64)


def refuse_too_few_rows(sheets: Sequence[Sheet], settings: schema.DataSettings) -> None:
    """Before anything else can be found wrong with so few."""
    if settings.is_site and sum(map(len, sheets)) < settings.min_rows:
        raise TooSmallError(f"it has fewer than {settings.min_rows} rows")


def tolerant(sheet: Sheet, task: schema.Table | schema.Text | schema.Image) -> Sheet:
    """Read each cell by the schema alone, since an error would tell of a row outside epsilon.

    A number that cannot be read is missing, and if no row has a label, the first gets one.
    """
    assert task.public
    kind, cells = objective_kind(task), {}
    facts = {key(title): each for title, each in task.public.columns.items()}
    if task.label_facts:
        facts[key(task.labels[0])] = task.label_facts
    for name in (
        name for name in facts.keys() & sheet.columns.keys() if not facts[name].categories
    ):
        cells[name] = _numbers(sheet, name, facts[name].unit or "")
        if count := int(
            np.sum(_is_filled(sheet, sheet.texts(name)) & ~_is_filled(sheet, cells[name]))
        ):
            sheet.notes.append(
                f"In column '{name}', {count:,} cells are no numbers, and so missing"
            )
    label, own = key(task.labels[0]), task.label_facts
    if own and label in sheet.columns and not kind.reads_lists:
        labels = cells.get(label, sheet.texts(label))
        is_usable = _is_filled(sheet, labels)
        if own.categories:
            coded = pc.dictionary_encode(labels)
            places = public.listed_labels(coded.dictionary.to_pylist(), public.label_names(task))
            is_usable &= (places >= 0)[coded.indices]
        if not is_usable.any():
            sheet.notes.append(
                "No row has a label that task.schema allows, so the site sends noise"
            )
            first = own.categories[0] if own.categories else repr(own.scaling[0])
            cells[label] = pc.if_else(np.arange(len(sheet)) == 0, first, labels)
    return replace(
        sheet,
        columns=sheet.columns | cells,
        typed={name: flags for name, flags in sheet.typed.items() if name not in cells},
        labelled={name: pair for name, pair in sheet.labelled.items() if name not in cells},
        reading=replace(sheet.reading, decimal="point"),
    )


def _is_filled(sheet: Sheet, cells: pa.Array) -> np.ndarray:
    marks = pa.array(["", *sheet.reading.marks.numbers], cells.type)
    return ~np.asarray(pc.is_in(pc.utf8_lower(cells), marks))


def _numbers(sheet: Sheet, name: str, unit: str) -> pa.Array:
    column = sheet.labelled[name][0] if name in sheet.labelled else sheet.column(name)
    cells = replace(sheet, columns={name: column}).texts(name)
    extras = rf"(?i)^[<>≤≥]=?|[\s\pZ]|{re.escape(unit)}$" if unit else r"^[<>≤≥]=?|[\s\pZ]"
    cells = pc.replace_substring_regex(cells, extras, "")
    decimal = sheet.reading.decimal
    if decimal == "comma" or (decimal == "auto" and sheet.delimiter == ";"):
        cells = pc.replace_substring_regex(cells, r"\.(\d{3})(,|\.\d{3})", r"\1\2")
        cells = pc.replace_substring(cells, ",", ".")
    else:
        cells = pc.replace_substring_regex(cells, r",(\d{3})\b", r"\1")
        cells = pc.replace_substring(cells, ",", ".") if decimal == "auto" else cells
    return pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, "")
