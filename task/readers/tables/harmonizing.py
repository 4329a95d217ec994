"""Apply `task.harmonize` to a sheet: rename columns, blank and recode cells, and scale numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.errors import BadInputError
from conf.schema import DataSettings, Rules, Steps
from conf.validation import counted, listed
from task.data.signature import key
from task.data.spellings import is_number
from task.readers.tables.marks import Marks
from task.readers.tables.rare_values import RareValues, is_usual_mark
from task.readers.tables.sheet import Sheet, no_column
from task.readers.tables.values import comparable, comparable_values


@dataclass(frozen=True)
class _Block:
    steps: Steps
    rows: np.ndarray
    """Whether it applies to each row."""
    is_strict: bool
    """Whether the file must have every column that it names."""


def harmonized(
    sheets: Sequence[Sheet], rules: Rules, site_column: str | None, settings: DataSettings | None
) -> list[Sheet]:
    """In each step a site's own rule comes first, and then the one for all sites.

    Rows to predict have no `settings`.
    """
    guarded = settings if settings and settings.min_rows > 1 else None
    marks = getattr(guarded.task, "missing", None) or () if guarded else ()
    unusual = [mark for mark in marks if not is_usual_mark(mark)]
    if not (rules.blocks or unusual):
        return list(sheets)
    sheets = [*map(_copy, sheets)]
    if unusual:  # at a site, each is a rule for every column, and has a rule's limits
        usual = Marks.given([*filter(is_usual_mark, marks)])
        sheets = [replace(sheet, reading=replace(sheet.reading, marks=usual)) for sheet in sheets]
    each = [_blocks(s, rules, site_column, not settings or settings.is_site) for s in sheets]
    for sheet, blocks in zip(sheets, each, strict=True):
        for block in blocks:
            _rename(sheet, block)
        for block in blocks:
            for title in block.steps.columns:
                _has(sheet, title, block)
            _scale(sheet, block)  # which takes effect when the numbers are read
    rare = RareValues(sheets, guarded) if guarded else None
    for step in (_blanks, lambda steps: steps.recode):
        for alike in zip(*each, strict=True):
            for title, codes in step(alike[0].steps).items():
                _recode_all(sheets, title, codes, alike, rare)
    for name in _columns_of_values(sheets[0], guarded) if guarded and unusual else ():
        _recode_all(sheets, name, dict.fromkeys(unusual, ""), [own[-1] for own in each], rare)
    return sheets


def _columns_of_values(sheet: Sheet, settings: DataSettings) -> list[str]:
    """Return those in which `task.missing` marks a cell."""
    task = settings.task
    roles = [getattr(task, role, None) for role in ("id", "group", "time")]
    taken = [*roles, *getattr(task, "text", ()), settings.site_column, settings.person]
    use = getattr(task, "use", None)
    used = {*map(key, [*use, *getattr(task, "labels", ())])} if use else sheet.columns
    return [
        name
        for name, column in sheet.columns.items()
        if name in used
        and name not in map(key, filter(None, taken))
        and not (pa.types.is_nested(column.type) or "binary" in str(column.type))
    ]


def _recode_all(
    sheets: Sequence[Sheet],
    title: str,
    codes: Mapping[str, str],
    blocks: Sequence[_Block],
    rare: RareValues | None,
) -> None:
    ends = np.cumsum([*map(len, sheets)])
    flags = rare.limits(title, codes) if rare and codes else [np.zeros(ends[-1], bool)] * 2
    kept, joined = (np.split(each, ends[:-1]) for each in flags)
    for sheet, block, is_kept, is_joined in zip(sheets, blocks, kept, joined, strict=True):
        _recode(sheet, title, codes, replace(block, rows=block.rows & ~is_kept))
        if is_joined.any():
            apart = pc.replace_substring_regex(cells := sheet.texts(title), "$", " (rare)")
            stored = _stored(sheet, key(title)) & ~is_joined
            _put(sheet, key(title), pc.if_else(is_joined, apart, cells), stored)


def _copy(sheet: Sheet) -> Sheet:
    fields = ("columns", "titles", "typed", "scales", "labelled")
    copies: dict[str, Any] = {name: dict(getattr(sheet, name)) for name in fields}
    return replace(sheet, parsed={}, **copies)


def _blanks(steps: Steps) -> dict[str, dict[str, str]]:
    return {title: dict.fromkeys(values, "") for title, values in steps.missing.items()}


def _blocks(sheet: Sheet, rules: Rules, site_column: str | None, is_site: bool) -> list[_Block]:
    every_row, is_new = np.ones(len(sheet), bool), sheet.reading.is_new
    blocks = [_Block(rules.own, every_row, not is_new)]
    if rules.sites and site_column and key(site_column) in sheet.columns:
        coded = pc.dictionary_encode(sheet.texts(site_column))
        names = comparable(sheet, coded.dictionary)
        for site in rules.sites:
            is_named = np.asarray(pc.equal(names, comparable_values([site])[0]))
            is_strict = bool(is_named.any()) and not is_new
            blocks.append(_Block(rules.blocks[site], is_named[coded.indices], is_strict))
    elif rules.sites and site_column and not is_new:
        sheet.column(site_column)
    elif rules.sites:
        advice = "; for one site's file, give --site NAME" if is_new else ""
        sheet.notes.append(
            f"The file is of no named site, so it is read without task.harmonize's rules for "
            f"{listed(rules.sites)}{advice}"
        )
    return [*blocks, _Block(rules.shared, every_row, not (is_new or is_site))]


def _has(sheet: Sheet, title: str, block: _Block) -> bool:
    if key(title) in sheet.columns:
        return True
    if block.is_strict:
        raise no_column(sheet.source, title, sheet.columns, ", which task.harmonize names")
    if block.rows.any() and not sheet.reading.is_new:
        sheet.notes.append(f"The file has no column '{title}', which task.harmonize names")
    return False


def _rename(sheet: Sheet, block: _Block) -> None:
    if not block.rows.any():
        return
    renamed = {
        key(old): new
        for old, new in block.steps.rename.items()
        # A file may have the new name already.
        if key(old) in sheet.columns or (key(new) not in sheet.columns and _has(sheet, old, block))
    }
    if not block.rows.all():
        _move(sheet, renamed, block.rows)
        return
    for new in renamed.values():
        if key(new) in sheet.columns and key(new) not in renamed:
            raise BadInputError(
                f"{sheet.source} already has a column '{new}', so task.harmonize cannot give "
                "another that name"
            )
    sheet.titles.update(renamed)
    by_name: list[dict[str, Any]] = [sheet.columns, sheet.titles, sheet.typed, sheet.labelled]
    for held in by_name:
        entries = {key(renamed.get(name, name)): value for name, value in held.items()}
        held.clear()
        held.update(entries)


def _move(sheet: Sheet, renamed: Mapping[str, str], rows: np.ndarray) -> None:
    """In a file of several sites, one site's cells move to the column that has the new name."""
    sources = {old: (sheet.texts(old), _stored(sheet, old)) for old in renamed}
    for old, (cells, stored) in sources.items():
        _put(sheet, old, pc.if_else(rows, "", cells), stored & ~rows)
    for old, new in renamed.items():
        if key(new) not in sheet.columns:
            sheet.titles[key(new)] = new
            _put(sheet, key(new), pa.repeat(pa.scalar("", "large_string"), len(rows)), rows & False)
        (cells, stored), there = sources[old], sheet.texts(new)
        for place in np.flatnonzero(rows & np.asarray(pc.not_equal(there, "")))[:1]:
            problem = f"task.harmonize renames '{old}' to '{new}', which has a value already"
            raise sheet.fault(int(place), problem)
        stored = np.where(rows, stored, _stored(sheet, key(new)))
        _put(sheet, key(new), pc.if_else(rows, cells, there), stored)
    for old in renamed:
        if not pc.any(pc.not_equal(sheet.columns[old], "")).as_py():
            del sheet.columns[old]


def _recode(sheet: Sheet, title: str, codes: Mapping[str, str], block: _Block) -> None:
    """All values change at once, so two codes can be swapped."""
    if (name := key(title)) not in sheet.columns or not codes:
        return
    cells, olds, news = sheet.texts(name), [*codes], [new.strip() for new in codes.values()]
    coded = pc.dictionary_encode(cells)
    found = pc.index_in(comparable(sheet, coded.dictionary), comparable_values(olds)).fill_null(-1)
    entries = np.where(block.rows, np.asarray(found)[coded.indices], -1)
    if block.is_strict and any(news) and (entries < 0).all():
        sheet.notes.append(f"No cell of '{title}' has a value that task.harmonize recodes")
    if not (is_changed := entries >= 0).any():
        return
    changed = pc.if_else(is_changed, pa.array(news, "large_string").take(entries.clip(0)), cells)
    # A rule's numbers have a decimal point, whatever the file's have.
    has_point = np.array([is_number(new) and "." in new for new in news])
    _put(sheet, name, changed, np.where(is_changed, has_point[entries], _stored(sheet, name)))
    if sheet.reading.is_new:
        count = counted(int(is_changed.sum()), "cell")
        sheet.notes.append(f"By task.harmonize, {count} of '{title}' are recoded or missing")


def _scale(sheet: Sheet, block: _Block) -> None:
    for title, scale in block.steps.scale.items():
        if (name := key(title)) in sheet.columns and block.rows.any():
            times, plus = sheet.scales.get(name, (np.ones(len(sheet)), np.zeros(len(sheet))))
            sheet.scales[name] = (
                np.where(block.rows, times * scale.times, times),
                np.where(block.rows, plus * scale.times + scale.plus, plus),
            )
            if sheet.reading.is_new:
                sheet.notes.append(
                    f"By task.harmonize, '{title}' is read as {scale.times:g} times its value"
                    + (f", plus {scale.plus:g}" if scale.plus else "")
                )


def _stored(sheet: Sheet, name: str) -> np.ndarray:
    kind = sheet.columns[name].type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.ones(len(sheet), bool)
    return sheet.typed.get(name, np.zeros(len(sheet), bool))


def _put(sheet: Sheet, name: str, cells: Any, stored: np.ndarray) -> None:
    sheet.columns[name], sheet.typed[name] = cells, stored
    sheet.labelled.pop(name, None)
