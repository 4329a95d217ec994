"""`task=table`: rows of numbers and categories."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError
from task.data import features
from task.data.examples import Corpus, Examples, unlabelled
from task.data.readers.labels import Sheets, labelled, names
from task.data.readers.locations import Sources
from task.data.readers.numbers import is_numeric, read_numbers
from task.data.readers.sheets import Sheet, read_sheets
from task.data.signature import Column, Signature, key
from task.objectives.lookup import objective_kind

MAX_CATEGORIES = 1000
FEW_CATEGORIES = 30


def read_features(
    task: schema.Table,
    sources: Sources,
    settings: schema.DataSettings,
    known: list[Column] | None = None,
) -> Corpus:
    """With `known`, read a trained model's columns and no others."""
    sheets = read_sheets(sources, [task.label])
    columns = known or _find_columns(task, sheets, settings.site_column)
    inputs = {
        split: unlabelled(np.concatenate([_cells(sheet, columns, task) for sheet in parts]))
        for split, parts in sheets.items()
    }
    return labelled(
        inputs,
        sheets,
        Signature(classes=[], shape=[len(columns)], columns=columns),
        settings,
        task.label,
    )


def _find_columns(task: schema.Table, sheets: Sheets, site: str | None) -> list[Column]:
    every = [sheet for parts in sheets.values() for sheet in parts]
    first = sheets["train"][0]
    excluded = [task.label, *filter(None, [site, task.group, task.id, task.time]), *task.ignore]
    for title in (*excluded, *task.categories):
        first.column(title)
    titles = [title for title in first.columns if title not in map(key, excluded)]
    if not titles:
        raise BadInputError(f"{first.source} has no column left to use as a feature")
    return [_describe(every, title, title in map(key, task.categories)) for title in titles]


def read_new_features(task: schema.Table, sheet: Sheet, signature: Signature) -> Examples:
    cells = _cells(sheet, signature.columns, task)
    return unlabelled(
        features.encode(cells, signature.columns, signature.columns, task.standardize)
    )


def _describe(sheets: Sequence[Sheet], title: str, is_listed: bool) -> Column:
    if title.startswith(("unnamed_", "unnamed: ")):
        raise BadInputError(
            f"{sheets[0].source} has a column with no name, perhaps of row numbers; "
            f"name it, or add \"task.ignore=['{title}']\""
        )
    if not is_listed and is_numeric(sheets, title):
        return Column(name=title)
    found = {name for s in sheets for name in pc.unique(_categories(s, title)).to_pylist()} - {""}
    rows = sum(len(sheet.numbers) for sheet in sheets)
    if len(found) > MAX_CATEGORIES or (
        not is_listed and len(found) > max(FEW_CATEGORIES, rows / 2)
    ):
        raise BadInputError(
            f"{sheets[0].source}: column '{title}' has {len(found):,} different values in {rows:,} "
            f"rows, like an identifier or a date; add \"task.ignore=['{title}']\". A column in "
            f"task.categories may have up to {MAX_CATEGORIES:,}"
        )
    return Column(name=title, categories=sorted(found))


def _categories(sheet: Sheet, title: str) -> Any:
    return pc.utf8_lower(names(sheet, title))


def _cells(sheet: Sheet, columns: Sequence[Column], task: schema.Table) -> np.ndarray:
    present = [column for column in columns if column.name in sheet.columns]
    if not present:
        sheet.column(columns[0].name)
    for name in (column.name for column in columns if column not in present):
        logging.getLogger("undrift").warning(
            "%s has no column '%s', so it is missing in every row", sheet.source, name
        )
    numeric = [column.name for column in present if column.categories is None]
    has_target = not objective_kind(task).reads_text and key(task.label) in sheet.columns
    values = read_numbers(sheet, numeric, task.decimal, [task.label] if has_target else [])
    for column in present:
        if column.categories is not None:
            known = pa.array(column.categories, pa.large_string())
            codes = pc.index_in(_categories(sheet, column.name), known)
            values[column.name] = np.asarray(codes.cast(pa.float64()).fill_null(np.nan))
    empty = np.full(len(sheet.numbers), np.nan)
    return np.column_stack([values.get(column.name, empty) for column in columns])
