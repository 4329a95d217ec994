"""A site's rows as a query reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conf.errors import BadInputError
from conf.validation import listed
from task.data import features
from task.data.examples import Examples
from task.data.people import count_people, people_by
from task.data.signature import OTHER, Column, Signature, key
from task.data.spellings import Spellings


@dataclass(frozen=True)
class Table:
    """`table["age"]` is a column as float64, with NaN where it is empty.

    A category is its place in that column's `categories`.
    """

    cells: np.ndarray
    columns: Sequence[Column]
    labels: np.ndarray
    """Each row's place among the run's classes, or its numbers."""
    persons: np.ndarray | None
    """A number for each row's person. None if each row is one."""

    @classmethod
    def of(cls, parts: Sequence[Examples], own: Signature, agreed: Signature) -> Self:
        """`parts` are laid out as `own`, the signature of their source."""
        labels = np.concatenate([part.labels for part in parts])
        cells = np.zeros((len(labels), 0))
        if own.columns:
            cells = np.vstack([part.take().inputs for part in parts])
            cells = features.aligned(cells, own.columns, agreed.columns)
        if own.classes:
            find = Spellings(agreed.classes).find
            places = [find(OTHER) if find(name) is None else find(name) for name in own.classes]
            labels = np.array(places, np.float64)[labels]
        known = [part.people for part in parts if part.people is not None]
        return cls(cells, agreed.columns, labels, np.concatenate(known) if known else None)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, name: str) -> np.ndarray:
        names = [key(column.name) for column in self.columns]
        if key(name) not in names:
            raise BadInputError(f"the run has no column '{name}'; it has {listed(names)}")
        return self.cells[:, names.index(key(name))]

    def count_people(self, where: np.ndarray | None = None) -> int:
        """Return how many people have a row, or a row for which `where` is true."""
        return count_people(self.persons, np.ones(len(self), bool) if where is None else where)

    def people_by(self, cells: np.ndarray, count: int) -> np.ndarray:
        """Return how many people are in each of `count` cells, given each row's cell.

        A row whose cell is NaN, or out of range, is in none.
        """
        return people_by(self.persons, cells, count)
