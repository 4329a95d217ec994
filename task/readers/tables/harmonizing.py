"""Apply `task.harmonize` to a sheet: rename columns, blank and recode cells, and scale numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.errors import BadInputError
from conf.schema import Rules, Steps
from conf.validation import counted, listed
from task.data.signature import key
from task.data.spellings import is_number
from task.readers.tables.sheet import Sheet, no_column

_EXPONENT = r"^-?\d+([.,]\d+)?e[-+]?\d{1,2}$"


@dataclass(frozen=True)
class _Block:
    steps: Steps
    rows: np.ndarray
    """Whether it applies to each row."""
    is_strict: bool
    """Whether the file must have every column that it names."""


def harmonized(sheet: Sheet, rules: Rules, site_column: str | None, is_site: bool) -> Sheet:
    """In each step a site's own rule comes first, and then the one for all sites."""
    if not rules.blocks:
        return sheet
    copies = {
        name: dict(getattr(sheet, name))
        for name in ("columns", "titles", "typed", "scales", "labelled")
    }
    sheet = replace(sheet, parsed={}, **copies)
    blocks = _blocks(sheet, rules, site_column, is_site)
    for block in blocks:
        _rename(sheet, block)
    for block in blocks:
        for title in block.steps.columns:
            _has(sheet, title, block)
    for block in blocks:
        for title, values in block.steps.missing.items():
            _recode(sheet, title, dict.fromkeys(values, ""), block)
    for block in blocks:
        for title, codes in block.steps.recode.items():
            _recode(sheet, title, codes, block)
    for block in blocks:
        _scale(sheet, block)
    return sheet


def comparable(sheet: Sheet, cells: Any) -> Any:
    """Return text in the one form that the spellings of a value share, such as -9 for -9.0."""
    cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKC"))
    cells = pc.replace_substring_regex(cells, r"[\s\pZ]+", " ")
    cells = pc.replace_substring_regex(cells, r"^−", "-")  # noqa: RUF001
    if (has_exponent := pc.match_substring_regex(cells, _EXPONENT)).true_count:
        numbers = pc.replace_substring(pc.if_else(has_exponent, cells, None), ",", ".")
        cells = pc.coalesce(numbers.cast(pa.float64()).cast(cells.type), cells)
    # Before three digits, the mark that is not the file's decimal one separates thousands.
    is_comma = sheet.reading.decimal == "comma" or (
        sheet.reading.decimal == "auto" and sheet.delimiter == ";"
    )
    decimals = rf"(?:{',' if is_comma else '[.]'}(\d{{3}})|[.,](\d{{1,2}}|\d{{4,}}))"
    cells = pc.replace_substring_regex(cells, rf"^(-?\d+){decimals}$", r"\1_\2\3")
    cells = pc.replace_substring_regex(cells, r"^(-?\d+)_0+$", r"\1")
    return pc.replace_substring_regex(cells, r"^(-?\d+)_(\d*[1-9])0*$", r"\1.\2")


def _blocks(sheet: Sheet, rules: Rules, site_column: str | None, is_site: bool) -> list[_Block]:
    every_row, is_new = np.ones(len(sheet), bool), sheet.reading.is_new
    blocks = [_Block(rules.own, every_row, not is_new)]
    if rules.sites and site_column and key(site_column) in sheet.columns:
        coded = pc.dictionary_encode(sheet.texts(site_column))
        names = comparable(sheet, coded.dictionary)
        for site in rules.sites:
            is_named = np.asarray(pc.equal(names, _values(sheet, [site])[0]))
            if is_named.any():
                blocks.append(_Block(rules.blocks[site], is_named[coded.indices], not is_new))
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
    if not sheet.reading.is_new:
        sheet.notes.append(f"The file has no column '{title}', which task.harmonize names")
    return False


def _rename(sheet: Sheet, block: _Block) -> None:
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
    for held in (sheet.columns, sheet.titles, sheet.typed, sheet.labelled):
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
    found = pc.index_in(comparable(sheet, coded.dictionary), _values(sheet, olds)).fill_null(-1)
    entries = np.where(block.rows, np.asarray(found)[coded.indices], -1)
    if block.is_strict and any(news) and (entries < 0).all():
        sheet.notes.append(f"No cell of '{title}' has a value that task.harmonize recodes")
    is_changed = entries >= 0
    changed = pc.if_else(is_changed, pa.array(news, "large_string").take(entries.clip(0)), cells)
    # A rule's numbers have a decimal point, whatever the file's have.
    has_point = np.array([is_number(new) and "." in new for new in news])
    _put(sheet, name, changed, np.where(is_changed, has_point[entries], _stored(sheet, name)))
    if sheet.reading.is_new and is_changed.any():
        count = counted(int(is_changed.sum()), "cell")
        sheet.notes.append(f"By task.harmonize, {count} of '{title}' are recoded or missing")


def _scale(sheet: Sheet, block: _Block) -> None:
    for title, scale in block.steps.scale.items():
        if (name := key(title)) in sheet.columns:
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


def _values(sheet: Sheet, values: list[str]) -> Any:
    """A rule's own numbers have a decimal point."""
    plain = replace(sheet, reading=replace(sheet.reading, decimal="point"))
    return comparable(plain, pa.array([value.strip() for value in values], "large_string"))


def _stored(sheet: Sheet, name: str) -> np.ndarray:
    kind = sheet.columns[name].type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.ones(len(sheet), bool)
    return sheet.typed.get(name, np.zeros(len(sheet), bool))


def _put(sheet: Sheet, name: str, cells: Any, stored: np.ndarray) -> None:
    sheet.columns[name], sheet.typed[name] = cells, stored
    sheet.labelled.pop(name, None)
