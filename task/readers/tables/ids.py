"""Columns that say whose row it is: `task.id`, and one like it that no setting names."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError, ColumnError
from task.data.examples import Corpus
from task.data.parts import Parts
from task.data.signature import Signature, key
from task.data.splitting import units_of
from task.readers.tables.categories import FEW_CATEGORIES, names
from task.readers.tables.sheet import Sheet, is_among

PERSON = re.compile(
    r"(patient|pat|pt|subject|subj|participant|person)[\W_]?(id|no|nr|num|number|code|key)\.?"
    r"|patient|participant|mrn|usubjid"
)
ID = re.compile(r"(.*[\W_])?(?i:id)|.*[a-z](Id|ID)")
"""For a name as it is typed, since `userId` is an id and `uric acid` is not."""
FEWEST_IDS, MOST_SHARE = 17, 0.1
MOST_CELLS, MOST_PAIRS, MOST_FEATURES = 2**22, 500, 100


def read_ids(sheets: Sequence[Sheet], title: str, sites: np.ndarray | None) -> np.ndarray | None:
    """Return a code for each row, which the rows of one id share. None if no id repeats."""
    cells = pa.chunked_array(
        [
            names(s.texts(title)) if key(title) in s.columns else pa.nulls(len(s), "large_string")
            for s in sheets
        ]
    ).combine_chunks()
    cells = pc.if_else(is_among(pc.utf8_lower(cells), sheets[0].reading.marks.numbers), None, cells)
    coded = pc.dictionary_encode(cells)
    if len(coded.dictionary) + cells.null_count == len(cells):
        return None
    codes = np.array(coded.indices.fill_null(-1), np.int64)
    sites = np.zeros(len(codes), np.int64) if sites is None else sites
    files = np.arange(len(sheets)).repeat([*map(len, sheets)])
    for owners in () if PERSON.fullmatch(key(title)) else (files, sites * len(sheets) + files):
        if all(_counts_rows(cells.take(rows)) for rows in Parts(owners) if len(rows)):
            return None  # each file, or each site, numbers its own rows
    for rows in Parts(sites):
        if len(rows) and not np.ptp(codes[rows]):  # a client who is one person tests on own rows
            codes[rows] = -1
    codes = np.where(codes < 0, len(coded.dictionary) + np.arange(len(codes)), codes)
    return codes if np.bincount(codes).max() > 1 else None


def _counts_rows(cells: pa.Array) -> bool:
    is_there = np.asarray(pc.is_in(pa.array(np.arange(len(cells) + 1)).cast(cells.type), cells))
    return bool(is_there[:-1].all() or is_there[1:].all())


def refuse_named_ids(
    sheets: Sequence[Sheet],
    signature: Signature,
    settings: schema.DataSettings,
    sites: np.ndarray | None,
    groups: np.ndarray | None,
) -> None:
    """Refuse a column that is named like an id, if rows of different `groups` share a value."""
    features = {column.name for column in signature.columns}
    for name in _undeclared(sheets[0], settings):
        title = sheets[0].titles.get(name, name)
        is_person = name == "id" or PERSON.fullmatch(name)
        if not (is_person or (name in features and ID.fullmatch(title))):
            continue
        if (codes := read_ids(sheets, name, sites)) is None:
            continue
        first, last = _ends(codes)
        is_apart = len(first) if groups is None else (groups[first] != groups[last]).any()
        if is_apart and len(first) > (1 if is_person else FEW_CATEGORIES):
            raise _refusal(title, settings)


def refuse_unnamed_ids(sheet: Sheet, corpus: Corpus, settings: schema.DataSettings) -> None:
    """Refuse a table's column if the rows that share a value of it are plainly one person's.

    They are then far more alike than rows with neighbouring values, as is not so for a measurement.
    """
    train = corpus.splits["train"]
    stored = np.arange(len(train)) if train.rows is None else train.rows
    count = min(len(sheet), max(5000, MOST_CELLS // len(sheet.columns)))
    rows = np.flatnonzero(stored < count)
    if len(rows) < 2 * FEWEST_IDS:
        return
    batch, units = train.take(rows), units_of(train)[rows]
    labels = batch.labels.reshape(len(rows), -1)
    columns, found = corpus.signature.columns, dict[str, int]()
    places = {column.name: place for place, column in enumerate(columns)}
    for name in _undeclared(sheet, settings):
        place = places.get(name)
        values = _sortable(sheet, name, stored[rows]) if place is None else batch.inputs[:, place]
        if (np.nan_to_num(values[:100]) % 1).any():
            continue
        first, last = _ends(values, MOST_SHARE)
        is_apart = units[first] != units[last]
        first, last = first[is_apart][:MOST_PAIRS], last[is_apart][:MOST_PAIRS]
        if len(first) <= FEWEST_IDS:
            continue
        others = [n for n in range(min(len(columns), MOST_FEATURES)) if n != place]
        is_coded = np.array([columns[n].categories is not None for n in others], bool)
        own, same, beside = (batch.inputs[r][:, others] for r in (first[1:], last[1:], first[:-1]))
        is_fresh = ~((own == same) | (np.isnan(own) & np.isnan(same))).all(1)  # so not a copy
        shared = _alike(own[is_fresh], same[is_fresh], beside[is_fresh], is_coded, 3).sum()
        own, same, beside = (labels[r][is_fresh] for r in (first[1:], last[1:], first[:-1]))
        has_label = _alike(own, same, beside, np.array([not corpus.signature.targets]), 10).all()
        if (has_label and (shared or place is not None)) or shared >= max(3, len(others) / 2):
            found[sheet.titles[name]] = len(first)
    if found:
        raise _refusal(max(found, key=found.__getitem__), settings)


def _undeclared(sheet: Sheet, settings: schema.DataSettings) -> list[str]:
    task = settings.task
    if not isinstance(task, schema.UsersData | schema.Generate):
        return []
    named = [*task.labels, task.id, task.group, task.time, settings.site_column]
    named += [
        title for s in ("categories", "text", "prompt") for title in getattr(task, s, ()) or ()
    ]
    taken = {key(title) for title in named if title}
    return [
        name
        for name, column in sheet.columns.items()
        if name not in taken and not task.accepts(name) and _has_names(column.type)
    ]


def _has_names(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    is_number = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or kind == pa.float64()
    return is_number or kind in (pa.string(), pa.large_string(), pa.string_view())


def _sortable(sheet: Sheet, name: str, rows: np.ndarray) -> np.ndarray:
    """Return a column that is no feature as numbers: its own, or else its cells' ranks."""
    cells = sheet.texts(name).take(rows)
    cells = pc.if_else(is_among(pc.utf8_lower(cells), sheet.reading.marks.numbers), None, cells)
    try:
        return np.array(cells.cast(pa.float64()).fill_null(np.nan))
    except pa.ArrowInvalid:
        return np.where(cells.is_null(), np.nan, pc.rank(cells, tiebreaker="dense"))


def _ends(values: np.ndarray, most_share: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last row of each value that repeats, in the values' order.

    There are none if one value has over `most_share` of the rows.
    """
    known = np.flatnonzero(np.isfinite(values))
    order = known[np.argsort(values[known], kind="stable")]
    starts = np.flatnonzero(np.diff(values[order], prepend=-np.inf))
    counts = np.diff(starts, append=len(order))
    is_kept = (counts > 1) & (counts.max(initial=0) <= most_share * len(values))
    return order[starts[is_kept]], order[(starts + counts - 1)[is_kept]]


def _alike(
    own: np.ndarray, same: np.ndarray, beside: np.ndarray, is_coded: np.ndarray, odds: int
) -> np.ndarray:
    """Return the columns in which `own` is nearer to `same` than to `beside`, by a sign test."""
    near, far = (np.where(is_coded, np.sign(g), g) for g in (abs(own - same), abs(own - beside)))
    wins, losses = (near < far).sum(0), (near > far).sum(0)
    return (wins >= odds * losses) & (wins - losses > 4 * np.sqrt(wins + losses))


def _refusal(title: str, settings: schema.DataSettings) -> BadInputError:
    setting = "task.group" if getattr(settings.task, "id", None) else "task.id"
    is_survey = isinstance(settings.task, schema.Table) and not settings.task.labels
    harm = "count as several" if is_survey else "be trained on and tested"
    return ColumnError(
        f"column '{title}' looks like an id that repeats, so the same person would {harm}. "
        f"To keep each one's rows together, add \"{setting}='{title}'\"; if it is no "
        f"such id, add \"task.accept=['{title}']\""
    )
