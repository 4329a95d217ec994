"""`task=table`: rows of numbers and categories."""

from collections.abc import Sequence

import numpy as np

from conf import schema
from conf.errors import BadInputError
from conf.validation import listed
from task import mapped
from task.data import features, public
from task.data.examples import Corpus, NewRows, unlabelled
from task.data.signature import Column, Notation, Signature, key
from task.data.spellings import is_number
from task.objectives.lookup import objective_kind
from task.readers.locations import Sources
from task.readers.tables.categories import as_typed, find_categories, read_codes, read_folded_codes
from task.readers.tables.cautions import in_words, table_marks
from task.readers.tables.ids import refuse_unnamed_ids
from task.readers.tables.kinds import find_numerals
from task.readers.tables.labels import labelled
from task.readers.tables.numbers import Numbers, read_numbers
from task.readers.tables.numerals import Numerals
from task.readers.tables.preparing import read_prepared
from task.readers.tables.quality_checks import (
    ends_in_totals,
    note_outside,
    note_totals,
    row_numbers,
    without_last_row,
)
from task.readers.tables.sheet import Sheet
from task.readers.tables.sheets import Sheets, every
from task.readers.tables.times import has_dates

MAX_CELLS = 2**30


def read_features(
    task: schema.Table,
    sources: Sources,
    settings: schema.DataSettings,
    trained: Signature | None = None,
) -> Corpus:
    """With `trained`, read that model's columns and no others."""
    sheets = read_prepared(sources, settings, task.labels)
    corpus = from_sheets(task, sheets, settings, trained)
    refuse_unnamed_ids(sheets["train"][0], corpus, settings)
    return corpus


def from_sheets(
    task: schema.Table,
    sheets: dict[str, list[Sheet]],
    settings: schema.DataSettings,
    trained: Signature | None = None,
    chosen: Sequence[str] = (),
) -> Corpus:
    """The features are those `chosen`, or else every column that has no other role.

    A row of totals is taken out of its sheet.
    """
    parts, absent, counters = every(sheets), list[str](), list[str]()
    if sum(len(sheet) * len(sheet.columns) for sheet in parts) > MAX_CELLS:
        raise BadInputError(f"{parts[0].source} is over the limit of {MAX_CELLS:,} cells")
    dates, unreadable = list[str](), list[str]()
    if trained:
        columns, numerals = trained.columns, [_numerals(s, trained.columns) for s in parts]
    elif task.public:
        columns = public.columns_of(task, settings.site_column)
        absent = _absent(task, parts[0], settings.is_site, columns)
        numerals = [_numerals(sheet, columns) for sheet in parts]
        _note_unlisted(task, parts[0], settings.site_column)
    else:
        absent = _absent(task, parts[0], settings.is_site)
        found = _find_columns(task, sheets, settings.site_column, chosen)
        columns, numerals, dates, unreadable = found
    numeric = [key(title) for title in task.labels[1 if task.duration else 0 :]]
    numeric = [] if objective_kind(task).reads_text else numeric
    for label in numeric:  # the features help to show its decimal mark
        for own, target in zip(numerals, find_numerals(parts, label, is_sure=True), strict=True):
            own.append(target)
    numbers = [read_numbers(own, _notations(columns)) for own in numerals]
    values = [{title: read.values for title, read in own.items()} for own in numbers]
    if ended := {id(s) for s, own in zip(parts, values, strict=True) if ends_in_totals(s, own)}:
        for files in sheets.values():
            files[:] = [without_last_row(s) if id(s) in ended else s for s in files]
        return from_sheets(task, sheets, settings, trained, chosen)
    if not trained:
        note_totals(parts[0], values[0])
        if not (chosen or task.use or task.public):  # where the features are named, each is meant
            counters = row_numbers(parts[0], task, columns, values[0])
            columns = [column for column in columns if column.title not in counters]
        columns = [
            c.model_copy(update={"notation": numbers[0][c.name].notation})
            if c.name in numbers[0] and not task.public
            else c
            for c in columns
        ]
    cells = (
        _cells(sheet, columns, own, bool(task.public))
        for sheet, own in zip(parts, numbers, strict=True)
    )
    inputs = {s: unlabelled(mapped.joined(next(cells) for _ in own)) for s, own in sheets.items()}
    signature = Signature(
        classes=[],
        shape=[len(columns)],
        columns=columns,
        absent=absent,
        row_numbers=counters,
        dates=dates,
        unreadable=unreadable,
    )
    targets = {label: [own[label].values for own in numbers] for label in numeric}
    return labelled(inputs, sheets, signature, settings, task.labels, targets)


def read_new_features(task: schema.Table, sheet: Sheet, signature: Signature) -> NewRows:
    cells, columns = read_new_cells(sheet, signature), signature.columns
    examples = unlabelled(features.encode(cells, columns, columns, task.standardize))
    return NewRows(examples, cautions=in_words(table_marks(sheet, cells, columns), len(cells)))


def read_new_cells(sheet: Sheet, signature: Signature) -> np.ndarray:
    columns = signature.columns
    numbers = read_numbers(_numerals(sheet, columns), _notations(columns))
    note_totals(sheet, {title: read.values for title, read in numbers.items()})
    return _cells(sheet, columns, numbers)


def _notations(columns: Sequence[Column]) -> dict[str, Notation]:
    """A schema knows a column's unit, and not how any file wrote its numbers."""
    return {c.name: c.notation for c in columns if c.notation and not c.bounds}


def _note_unlisted(task: schema.Table, sheet: Sheet, site: str | None) -> None:
    assert task.public
    named = [*task.public.columns, *task.labels, *task.ignore, task.id, task.group, task.time, site]
    known = {key(title) for title in named if title}
    if task.use:
        return
    if others := [sheet.titles.get(name, name) for name in sheet.columns if name not in known]:
        sheet.notes.append(f"These columns are not in task.schema, so not used: {listed(others)}")
        sheet.as_written.update({title: {} for title in others})


def _absent(
    task: schema.Table, sheet: Sheet, is_site: bool, declared: Sequence[Column] = ()
) -> list[str]:
    """Return the settings that name a column which this site lacks. Only a site may lack one."""
    named = {
        "task.use=": task.use or [],
        "task.ignore=": task.ignore,
        "task.categories=": task.categories,
        "task.accept=": [title for title in task.accept if key(title) != "all"],
        "task.indicators=": [] if isinstance(task.indicators, bool) else task.indicators,
        "task.harmonize's column ": schema.rules_of(task).shared.columns,
        "task.schema's column ": [column.title for column in declared],
    }
    absent = []
    for setting, titles in named.items():
        for title in (title for title in titles if key(title) not in sheet.columns):
            if not is_site:
                sheet.column(title)
            absent.append(setting + title)
    return absent


def _find_columns(
    task: schema.Table, sheets: Sheets, site: str | None, chosen: Sequence[str]
) -> tuple[list[Column], list[list[Numerals]], list[str], list[str]]:
    """Return the features, for each sheet those that are numbers, and the columns that are left
    out as dates, and as unreadable."""
    parts, first = every(sheets), sheets["train"][0]
    needed = [*task.labels, *filter(None, [site, task.group, task.time])]
    for title in (*needed, *chosen):
        first.column(title)
    excluded = {*map(key, [*needed, *task.ignore, task.id or ""])}
    if site and task.use and task.uses(site):
        raise BadInputError(f"task.use has '{site}', which as partition.column is no feature")
    flagged = [] if isinstance(task.indicators, bool) else [*map(key, task.indicators)]
    columns, numerals, dates, unreadable = [], [list[Numerals]() for _ in parts], [], []
    for name in chosen or (
        name for name in first.columns if name not in excluded and task.uses(name)
    ):
        title, is_listed = first.titles[name], name in map(key, task.categories)
        has_indicator = task.indicators is True or name in flagged
        if not (is_listed or chosen or task.accepts(name, by_name=True)) and has_dates(first, name):
            dates.append(title)
            continue
        try:
            found, categories = _values_of(sheets, name, is_listed)
            is_skipped = task.skip_unreadable and not all(own.is_readable for own in found)
        except BadInputError:
            if not (is_skipped := task.skip_unreadable):
                raise
        if is_skipped:
            unreadable.append(title)
            continue
        column = Column(name=name, title=title, categories=categories, has_indicator=has_indicator)
        columns.append(column if found else column.with_case(as_typed(sheets, name)))
        for own, numbers in zip(numerals, found, strict=False):
            own.append(numbers)
    for name in sorted(
        (first.columns.keys() & flagged) - {c.name for c in columns if c.has_indicator}
    ):
        first.notes.append(f"task.indicators has no effect on '{name}', which is no feature")
    if not columns:
        raise BadInputError(f"{first.source} has no column left to use as a feature")
    return columns, numerals, dates, unreadable


def _values_of(
    sheets: Sheets, name: str, is_listed: bool
) -> tuple[list[Numerals], list[str] | None]:
    """Return a column's numbers in each sheet, or else its categories."""
    parts = every(sheets)
    if name.startswith(("unnamed_", "unnamed: ")):
        raise BadInputError(
            f"{parts[0].source} has a column with no name, perhaps of row numbers; "
            f"name it, or add \"task.ignore=['{name}']\""
        )
    if found := [] if is_listed else find_numerals(parts, name):
        return found, None
    if any(name in sheet.scales for sheet in parts):
        title = parts[0].titles[name]
        raise BadInputError(
            f"{parts[0].source}: task.harmonize scales '{title}', which holds names"
        )
    return [], find_categories(sheets, name, is_listed)


def _numerals(sheet: Sheet, columns: Sequence[Column]) -> list[Numerals]:
    """Return those of a trained model's columns of numbers that the sheet has."""
    if not any(column.name in sheet.columns for column in columns):
        sheet.column(columns[0].name)
    for column in (column for column in columns if column.name in sheet.labelled):
        codes, names = sheet.labelled[column.name]  # a few rows cannot show which training read
        is_named = not all(map(is_number, column.categories or ()))
        sheet.columns[column.name] = names if is_named else codes
    return [
        find_numerals([sheet], c.name, is_sure=True)[0]  # in the site's own unit
        if c.name in sheet.scales
        else Numerals(sheet, c.name, c.notation.unit if c.notation else "", c.is_binary)
        for c in columns
        if c.categories is None and c.name in sheet.columns
    ]


def _cells(
    sheet: Sheet, columns: Sequence[Column], numbers: dict[str, Numbers], is_declared: bool = False
) -> np.ndarray:
    def values_of(column: Column) -> np.ndarray:
        if column.name not in sheet.columns:
            sheet.notes.append(
                f"The file has no column '{column.name}', so it is missing in every row"
            )
            return np.full(len(sheet), np.nan)
        if column.categories is not None:
            if column.other is not None:
                return read_folded_codes(sheet, column.name, column.categories)
            return read_codes(sheet, column.name, column.categories, is_declared)
        if column.bounds:
            note_outside(sheet, column.name, numbers[column.name].values, column.bounds)
        return numbers[column.name].values

    by_column = mapped.joined(values_of(column)[None] for column in columns)
    blocks = mapped.blocks(np.empty((1, len(columns))), len(sheet))
    return mapped.joined(np.ascontiguousarray(by_column[:, rows].T) for rows in blocks)
