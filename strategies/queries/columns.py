"""A site's features, label and text lengths, read one column at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from conf.schema import Task, Tokenised
from strategies.queries.base import Site
from task.data.examples import UNLABELLED, Corpus, Examples
from task.data.people import people_by
from task.data.signature import OTHER, Signature, key
from task.data.spellings import Spellings
from task.objectives.lookup import objective_kind

LENGTH = "length in tokens"


class Heading(NamedTuple):
    title: str
    categories: Sequence[str] | None = None
    is_label: bool = False
    is_set: bool = False
    """Whether a row may have several of its categories."""


def headings_of(signature: Signature, task: Task) -> dict[str, Heading]:
    found = {key(c.name): Heading(c.title or c.name, c.categories) for c in signature.columns}
    if isinstance(task, Tokenised):
        found[LENGTH] = Heading(LENGTH)
    titles = {key(title): title for title in getattr(task, "labels", ())}
    for target in signature.targets:
        found[key(target.name)] = Heading(titles.get(key(target.name), target.name), is_label=True)
    if signature.classes and signature.classes != [UNLABELLED]:
        title = ", ".join(titles.values()) or "label"
        found[key(title)] = Heading(
            title, signature.classes, True, objective_kind(task).reads_lists
        )
    return found


@dataclass(frozen=True)
class Columns:
    rows: Examples
    corpus: Corpus
    """Whose signature the `rows` follow."""
    signature: Signature
    """The names that may be told."""
    task: Task
    no_outcome: int = 0

    @classmethod
    def at(cls, site: Site) -> Self:
        """Return its training rows, which in a survey are all. The few that a run holds out would
        otherwise follow by subtracting its statistics."""
        raw, part = site.data.raw, site.data.settings.part
        name = raw.site_names[part.client] if part and len(raw.site_names) == part.clients else ""
        no_outcome = raw.no_outcome.get(name, 0) if name or not part else 0
        return cls(raw.splits["train"], raw, site.signature, site.config.task, no_outcome)

    def __len__(self) -> int:
        return len(self.rows)

    def people(self, where: np.ndarray | None = None) -> int:
        return self.rows.count_people(where)

    def __iter__(self) -> Iterator[tuple[str, Heading, np.ndarray]]:
        """A category is its place among the heading's, or their number if it is none of them.

        The values of a heading that `is_set` are places among the corpus's own classes.
        """
        headings, own = headings_of(self.signature, self.task), self.corpus.signature
        for column, values in zip(own.columns, self.rows.columns(), strict=False):
            heading = headings.get(key(column.name))
            is_told = heading and (heading.categories is None) == (column.categories is None)
            if heading and is_told and not heading.is_label:
                yield key(column.name), heading, _recoded(values, column.categories, heading)
        if LENGTH in headings:
            yield LENGTH, headings[LENGTH], self.rows.lengths().astype(np.float64)
        labels = np.asarray(self.rows.labels, np.float64)
        for place, target in enumerate(own.targets):
            yield key(target.name), headings[key(target.name)], labels[:, place]
        for name, heading in headings.items():
            if heading.is_label and heading.categories is not None:
                yield (
                    name,
                    heading,
                    labels if heading.is_set else _recoded(labels, own.classes, heading),
                )

    def tally(self, heading: Heading, values: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
        """Return the rows in each cell, and the people. The last two are unlisted and missing.

        A column of numbers has the `width` 0, so all its values are unlisted.
        """
        if heading.is_set:
            return self._tally_sets(heading, values.astype(np.int64), width)
        known = len(heading.categories or ())
        cells = np.where(values < known, values, width) if known else np.full(len(values), width)
        cells = np.where(np.isnan(values), width + 1, cells)
        return people_by(None, cells, width + 2), people_by(self.rows.people, cells, width + 2)

    def _tally_sets(
        self, heading: Heading, cells: np.ndarray, width: int
    ) -> tuple[np.ndarray, ...]:
        names, find = objective_kind(self.task).names, Spellings(heading.categories or ()).find
        holders: list[list[int]] = [[] for _ in range(width + 2)]
        for cell, text in enumerate(self.corpus.signature.classes):
            for place in map(find, names([text])):
                holders[width if place is None else place].append(cell)
        rows, people = np.zeros((2, width + 2))
        for place in (place for place, own in enumerate(holders) if own):
            has = np.isin(cells, holders[place])
            rows[place], people[place] = (
                has.sum(),
                min(self.people(has), self.people(~has) or np.inf),
            )
        return rows, people


def _recoded(values: np.ndarray, own: Sequence[str] | None, heading: Heading) -> np.ndarray:
    if own is None or heading.categories is None or [*own] == [*heading.categories]:
        return values
    find = Spellings(heading.categories).find
    other = len(heading.categories) if find(OTHER) is None else find(OTHER)
    lookup = [other if place is None else place for place in map(find, own)]
    return np.array([*lookup, np.nan])[np.nan_to_num(values, nan=-1).astype(np.int64)]
