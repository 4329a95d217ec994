"""Give the examples of a task's sheets their labels, sites and groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError
from task.data.examples import Corpus, Examples
from task.data.readers.numbers import read_numbers
from task.data.readers.sheets import Sheet
from task.data.readers.times import read_times
from task.data.signature import Column, Signature, find_twins, key, name_sites, sort_classes
from task.objectives.lookup import objective_kind

MAX_CLASSES = 10_000
NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "?")

Sheets = Mapping[str, Sequence[Sheet]]


def labelled(
    inputs: Mapping[str, Examples],
    sheets: Sheets,
    signature: Signature,
    settings: schema.DataSettings,
    label: str,
) -> Corpus:
    """Join each split's `inputs` to its columns."""
    task, site, site_names = settings.task, settings.site_column, list[str]()
    group, decimal = getattr(task, "group", None), getattr(task, "decimal", "auto")
    fields: dict[str, dict[str, np.ndarray]] = {}
    if not objective_kind(task).reads_text:
        fields["labels"] = {
            split: np.concatenate([_targets(sheet, label, decimal, signature) for sheet in parts])
            for split, parts in sheets.items()
        }
        signature = signature.model_copy(update={"targets": [Column(name=key(label))]})
    else:
        classes, fields["labels"] = _codes(sheets, label, NO_LABEL)
        _check_classes(classes, label)
        absent = []
        if positive := getattr(task, "positive", None):
            absent = [f"task.positive={p}" for p in positive if key(p) not in map(key, classes)]
            if absent and not settings.is_site:
                raise BadInputError(f"{absent[0]} occurs nowhere in column '{label}'")
            is_event = np.isin([*map(key, classes)], [*map(key, positive)]).astype(np.int64)
            fields["labels"] = {split: is_event[c] for split, c in fields["labels"].items()}
            classes = [f"not {'|'.join(positive)}", "|".join(positive)]
        signature = signature.model_copy(update={"classes": classes, "absent": absent})
    if site:
        spellings, codes = _codes(sheets, site)
        rows = np.bincount(np.concatenate([*codes.values()])).tolist()
        counted = dict(zip(spellings, rows, strict=True))
        site_names, sites = name_sites(counted, settings.compatibility)
        fields["sites"] = {split: np.array(sites)[c] for split, c in codes.items()}
    if time := getattr(task, "time", None):
        keys = iter(read_times([s for parts in sheets.values() for s in parts], time, decimal))
        fields["times"] = {s: np.concatenate([next(keys) for _ in p]) for s, p in sheets.items()}
    if group:
        fields["groups"] = groups = _codes(sheets, group)[1]
        if shared := len(np.intersect1d(groups["train"], groups.get("test", []))):
            raise BadInputError(f"{shared} values of '{group}' are in both train and test")
    splits = {
        split: replace(examples, **{field: values[split] for field, values in fields.items()})
        for split, examples in inputs.items()
    }
    return Corpus(splits, signature, site_names=site_names)


def names(sheet: Sheet, title: str) -> Any:
    """Return a column's cells as names, where 1.0 and 1,0 are 1, and 2,5 is 2.5."""
    cells = pc.replace_substring_regex(sheet.texts(title), r"^(-?\d+)[.,]0{1,2}$", r"\1")
    cells = pc.replace_substring_regex(cells, r"^(-?\d+),(\d{1,2})$", r"\1.\2")
    return pc.utf8_normalize(cells, "NFC")


def _codes(
    sheets: Sheets, title: str, empty: Sequence[str] = ("",)
) -> tuple[list[str], dict[str, np.ndarray]]:
    cells = {split: [names(sheet, title) for sheet in parts] for split, parts in sheets.items()}
    found: set[str] = set()
    for split, parts in sheets.items():
        for sheet, column in zip(parts, cells[split], strict=True):
            is_empty = pc.is_in(pc.utf8_lower(column), pa.array(empty, pa.large_string()))
            if (place := pc.index(is_empty, True).as_py()) >= 0:
                raise sheet.fault(
                    place, f"column '{title}' is empty", column[place].as_py() or None
                )
            found.update(pc.unique(column).to_pylist())
    ordered = sort_classes(found)
    known = pa.array(ordered, pa.large_string())
    return ordered, {
        split: np.concatenate([np.asarray(pc.index_in(c, known), np.int64) for c in columns])
        for split, columns in cells.items()
    }


def _targets(sheet: Sheet, title: str, decimal: str, signature: Signature) -> np.ndarray:
    numeric = [column.name for column in signature.columns if column.categories is None]
    numeric = [name for name in numeric if name in sheet.columns]
    values = read_numbers(sheet, [title], decimal, numeric)[title]
    for place in np.flatnonzero(np.isnan(values)):
        raise sheet.fault(int(place), f"column '{title}' is empty")
    return values[:, None]


def _check_classes(classes: list[str], title: str) -> None:
    if len(classes) > MAX_CLASSES:
        raise BadInputError(
            f"column '{title}' has {len(classes):,} values, and the limit is {MAX_CLASSES:,} "
            "classes; to predict a number, set task.target=number"
        )
    if twins := find_twins(classes):
        error = BadInputError(f"two labels in column '{title}' differ only in case or spacing")
        error.add_note(f"found {twins[0][:40]!r} and {twins[1][:40]!r}")
        raise error
