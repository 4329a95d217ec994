"""Read a task's labelled files: harmonised, and without the rows that have no outcome."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError
from conf.validation import counted, listed
from task.data.signature import key, name_sites
from task.objectives.lookup import objective_kind
from task.readers.locations import Sources
from task.readers.tables.classes import doubtful_marks
from task.readers.tables.harmonizing import harmonized
from task.readers.tables.offering import offered, refuse_too_few_rows, tolerant
from task.readers.tables.sheet import Reading, Sheet, is_among, is_total
from task.readers.tables.sheets import every, read_sheets
from task.readers.tables.values import comparable


def read_prepared(
    sources: Sources, settings: schema.DataSettings, wanted: Sequence[str]
) -> dict[str, list[Sheet]]:
    task = settings.task
    site, read = settings.site_column, read_sheets(sources, Reading.of(task, wanted))
    found = [offered(sheet, settings) for sheet in every(read)]
    mended = iter(harmonized(found, schema.rules_of(task), site, settings))
    sheets = {split: [next(mended) for _ in parts] for split, parts in read.items()}
    refuse_too_few_rows(sheets["train"], settings)
    if (
        settings.secret
        and isinstance(task, schema.Table | schema.Text | schema.Image)
        and task.public
    ):
        sheets = {s: [tolerant(sheet, task) for sheet in parts] for s, parts in sheets.items()}
    # In a series a gap has a meaning, and in a list of labels an empty cell has.
    if not isinstance(task, schema.UsersData) or objective_kind(task).reads_lists:
        return sheets
    return {
        split: [
            _with_outcome(sheet, task, site, objective_kind(task).reads_text, bool(settings.secret))
            for sheet in parts
        ]
        for split, parts in sheets.items()
    }


def _with_outcome(
    sheet: Sheet, task: schema.UsersData, site: str | None, is_class: bool, is_private: bool = False
) -> Sheet:
    is_unknown, marks = np.zeros(len(sheet), bool), set[str]()
    for place, title in enumerate(task.labels):
        is_event = bool(task.duration) and not place
        is_missing = _is_missing(sheet, title, is_event or is_class)
        is_unknown |= is_missing
        marks |= {*pc.unique(sheet.texts(title).filter(is_missing)).to_pylist()} - {""}
    if not is_unknown.any():
        return sheet
    where = f"column '{listed(task.labels)}'"
    if is_unknown.all():
        raise BadInputError(f"{sheet.source}: no row has an outcome in {where}")
    kept = sheet.select(np.flatnonzero(~is_unknown))
    if is_unknown[-1] and is_total(column[-1].as_py() for column in sheet.columns.values()):
        sheet.notes.append(f"Not using row {sheet.numbers[-1]}, which sums up the others")
        is_unknown[-1] = False
    if not len(rows := np.flatnonzero(is_unknown)):
        return kept
    counts = _by_site(sheet, site, rows) if site else {"": len(rows)}
    note = f"Leaving out {len(rows):,} of {counted(len(sheet), 'row')} with no outcome in {where}"
    if site:
        note += ": " + listed(
            [f"{count:,} at {name or 'no site'}" for name, count in counts.items()]
        )
    if shown := [repr(mark[:20]) for mark in sorted(marks)]:
        note += f". They include {listed(shown, 5)}; see task.missing"
    sheet.notes.append(note)
    if is_private:
        return _with_borrowed_labels(sheet, task.labels, ~np.isin(sheet.numbers, kept.numbers))
    return replace(kept, no_outcome=counts)


def _with_borrowed_labels(sheet: Sheet, labels: Sequence[str], is_unknown: np.ndarray) -> Sheet:
    lent = sheet.select(np.where(is_unknown, is_unknown.argmin(), np.arange(len(sheet))))
    names, changes = {*map(key, labels)}, dict[str, Any]()
    for field in ("columns", "typed", "scales", "labelled"):
        own = {name: cells for name, cells in getattr(lent, field).items() if name in names}
        changes[field] = getattr(sheet, field) | own
    return replace(sheet, parsed={}, unlabelled=sheet.numbers[is_unknown], **changes)


def _is_missing(sheet: Sheet, title: str, is_class: bool) -> np.ndarray:
    coded, marks = pc.dictionary_encode(sheet.texts(title)), sheet.reading.marks
    missing = marks.numbers
    if is_class:
        missing = [*marks.labels, *doubtful_marks(sheet, set(coded.dictionary.to_pylist()))]
    is_mark = is_among(pc.utf8_lower(coded.dictionary), missing)
    if any(mark[-1:].isdigit() for mark in missing):  # -9 is also written -9.0
        is_mark = pc.or_(is_mark, is_among(comparable(sheet, coded.dictionary), missing))
    return np.asarray(is_mark)[coded.indices]


def _by_site(sheet: Sheet, site: str, rows: np.ndarray) -> dict[str, int]:
    spellings = Counter(sheet.texts(key(site)).take(rows).to_pylist())
    names, codes = name_sites(spellings)
    return dict(zip(names, map(int, np.bincount(codes, [*spellings.values()])), strict=True))
