"""Keep a rule from singling out a value that few people have.

Two runs, with and without the rule, would differ by those people's rows. A refusal would show that
they exist, so the value is left as it is, and only the site's own log says so.
"""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.validation import listed
from task.data.people import is_small, people_by
from task.data.signature import key
from task.data.spellings import is_number
from task.objectives.lookup import objective_kind
from task.readers.tables.marks import Marks
from task.readers.tables.sheet import Sheet
from task.readers.tables.values import comparable, comparable_values

FEW_VALUES = 12
_MARKS = frozenset(Marks().numbers)
_USUAL = re.compile(r"-1|-[789]+|[789]{3,}|#.*|(unknown|missing|lost|refused|not)\b.*")
_USUAL_AMONG_CODES = ("8", "9", "88", "98", "99")


def is_usual_mark(value: str) -> bool:
    """Whether it stands for a missing value in any column, and so tells nothing of a person."""
    return key(value) in _MARKS or bool(_USUAL.fullmatch(key(value)))


class RareValues:
    """A value is rare by the file as it is written, whatever an earlier rule has made common."""

    def __init__(self, sheets: Sequence[Sheet], settings: schema.DataSettings) -> None:
        self._sheets, self._settings = sheets, settings
        self._rare: dict[str, np.ndarray] = {}
        self._changed: dict[str, np.ndarray] = {}

    def limits(self, title: str, codes: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
        """Flag, in all sheets end to end, the rows that `codes` must leave as they are, and those
        that need another name so as not to be counted with others. Empty text is missing."""
        sheets, name, least = self._sheets, key(title), self._settings.min_rows
        coded = pc.dictionary_encode(pa.concat_arrays([_texts(sheet, name) for sheet in sheets]))
        spelt = pc.dictionary_encode(comparable(sheets[0], coded.dictionary))
        values, places = spelt.dictionary.to_pylist(), np.asarray(spelt.indices)[coded.indices]
        people = people_by(_persons(sheets, self._settings), places, len(values))
        is_rare = self._rare.setdefault(name, is_small(people, least)[places])
        was_changed = self._changed.setdefault(name, np.zeros(len(places), bool))

        olds, news = (comparable_values([*side]).to_pylist() for side in (codes, codes.values()))
        renamed = dict(zip(olds, news, strict=True))
        held = {v: n for v, n in zip(values, people.tolist(), strict=True) if v not in _MARKS}
        column = _Column(held, Counter(renamed.get(v, v) for v in held), *self._kind(name))
        is_named = np.array([value in renamed for value in values])[places]
        is_exempt = np.array([v in renamed and column.exempts(v, renamed[v]) for v in values])
        is_kept = is_rare & is_named & (was_changed | ~is_exempt[places])
        targets = {renamed[old] for old in renamed if old in held and old != renamed[old]} - _MARKS
        is_joined = np.array([value in targets for value in values])[places]
        is_joined &= is_rare & (is_kept | ~is_named) & (column.has_names or not column.has_numbers)
        was_changed |= is_rare & is_named & ~is_kept
        if shown := [repr(values[place][:40]) for place in np.unique(places[is_kept | is_joined])]:
            sheets[0].notes.append(
                f"In column '{title}', fewer than policy.min_rows={least} people have "
                f"{listed(shown, 5)}, so no rule changes those cells or adds others to them. If "
                "they are wrong, mend them in the file"
            )
        return is_kept, is_joined

    def _kind(self, name: str) -> tuple[bool, bool]:
        task = self._settings.task
        is_class = name in map(key, getattr(task, "labels", [])[:1]) and bool(
            objective_kind(task).reads_text or getattr(task, "duration", None)
        )
        has_names = is_class or name in map(key, getattr(task, "categories", ()))
        # In a survey, which has no label, any column may be a regression's outcome.
        return is_class or not getattr(task, "labels", True), has_names


@dataclass(frozen=True)
class _Column:
    held: dict[str, int]
    """The people who have each value."""
    results: Counter[str]
    """How many values would become each."""
    is_class: bool
    has_names: bool
    """Whether even its numbers are names."""

    @functools.cached_property
    def has_numbers(self) -> bool:
        people = sum(self.held[value] for value in filter(is_number, self.held))
        return 2 * people > sum(self.held.values())

    def exempts(self, old: str, new: str) -> bool:
        """Whether this change may be made however few people have the value."""
        if old in _MARKS or (self.has_numbers and not self.has_names and not re.search(r"\d", old)):
            return True  # it is no value, or without the rule the word would stop the run
        if new not in _MARKS:  # a new name hides nobody, and shows nobody
            is_name = self.has_names or not is_number(new) or len(self.held) <= 2
            return is_name and self.results[new] == 1 and not is_usual_mark(new)
        is_code = old in _USUAL_AMONG_CODES or (old == "0" and self.is_class and len(self.held) > 3)
        return is_usual_mark(old) or (is_code and len(self.held) <= FEW_VALUES)


def _texts(sheet: Sheet, name: str) -> pa.Array:
    if name in sheet.columns:
        return sheet.texts(name)
    return pa.repeat(pa.scalar("", pa.large_string()), len(sheet))


def _persons(sheets: Sequence[Sheet], settings: schema.DataSettings) -> np.ndarray | None:
    title = settings.person or getattr(settings.task, "id", None)
    if not title or any(key(title) not in sheet.columns for sheet in sheets):
        return None
    cells = pa.concat_arrays([sheet.texts(title) for sheet in sheets])
    return np.asarray(pc.dictionary_encode(pc.utf8_lower(cells)).indices)
