"""Labelled examples, whose inputs may stay in a memory-mapped file until a batch needs them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from task import mapped
from task.data.people import count_people
from task.data.signature import Signature

UNLABELLED = "unlabelled"
"""The one class of a table that is read without a label."""


@dataclass(frozen=True)
class Examples:
    """Rows of features, images as bytes, or texts whose tokens lie end to end with no padding."""

    inputs: np.ndarray
    labels: np.ndarray
    """From a reader, each row's place among the label names, or its numbers. Later, encoded."""
    offsets: np.ndarray | None = None
    """For text: stored example i is `inputs[offsets[i]:offsets[i + 1]]`."""
    sites: np.ndarray | None = None
    groups: np.ndarray | None = None
    """A number that rows share if they must stay together: by `task.group` or `task.id`, and once
    the rows are split, as copies."""
    strata: np.ndarray | None = None
    """Each row's kind, by which a partition skews. None is its label."""
    rows: np.ndarray | None = None
    """Which stored examples these are. None is all of them."""
    times: np.ndarray | None = None
    """From `task.time`: float64 keys, of which a later row has a larger one."""
    stretches: np.ndarray | None = None
    """For a series: a number that rows share while their times follow with no gap."""
    copies: np.ndarray | None = None
    """Until the rows are split: a number that a row shares with its copies."""
    people: np.ndarray | None = None
    """From `policy.person` or `task.id`: a number for each row's person. None is one each."""
    is_unlabelled: np.ndarray | None = None
    """Under record-level privacy, until the rows are split: which hold another row's label for
    lack of their own. To leave them out sooner would move the others across the split."""

    def __len__(self) -> int:
        return len(self.labels)

    def count_people(self, where: np.ndarray | None = None) -> int:
        """Return how many people have a row, or a row for which `where` is true."""
        return count_people(self.people, np.ones(len(self), bool) if where is None else where)

    def kinds(self) -> np.ndarray:
        return self.labels if self.strata is None else self.strata

    def select(self, rows: np.ndarray) -> Self:
        """Return these rows without copying their inputs."""
        return replace(
            self,
            labels=self.labels[rows],
            sites=None if self.sites is None else self.sites[rows],
            groups=None if self.groups is None else self.groups[rows],
            strata=None if self.strata is None else self.strata[rows],
            times=None if self.times is None else self.times[rows],
            stretches=None if self.stretches is None else self.stretches[rows],
            copies=None if self.copies is None else self.copies[rows],
            people=None if self.people is None else self.people[rows],
            is_unlabelled=None if self.is_unlabelled is None else self.is_unlabelled[rows],
            rows=rows if self.rows is None else self.rows[rows],
        )

    def take(self, rows: np.ndarray | None = None) -> "Examples":
        """Return a batch: these rows, or all, with their inputs copied out."""
        rows = np.arange(len(self)) if rows is None else rows
        labels, stored = self.labels[rows], rows if self.rows is None else self.rows[rows]
        if self.offsets is None:
            return Examples(self.inputs[stored], labels)
        starts = self.offsets[stored]
        lengths = self.offsets[stored + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return Examples(self.inputs[positions], labels, offsets)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the inputs of a table or of images, in blocks of rows that fit in memory."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        for block in mapped.blocks(self.inputs, len(rows)):
            yield mapped.take(self.inputs, rows[block])

    def cells(self, columns: slice = slice(None)) -> np.ndarray:
        """Return some of a table's columns, without holding the others in memory."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return mapped.take(self.inputs[:, columns], rows)

    def columns(self) -> Iterator[np.ndarray]:
        """Yield each of a table's columns."""
        step = 2 * mapped.LARGE_BYTES // (8 * len(self) + 1) or 1
        for start in range(0, self.inputs.shape[1], step):
            yield from self.cells(slice(start, start + step)).T

    def lengths(self) -> np.ndarray:
        """Return each text's number of tokens."""
        assert self.offsets is not None
        lengths = np.diff(self.offsets)
        return lengths if self.rows is None else lengths[self.rows]


def unlabelled(inputs: np.ndarray, offsets: np.ndarray | None = None) -> Examples:
    count = len(inputs) if offsets is None else len(offsets) - 1
    return Examples(inputs, np.zeros(count, np.int64), offsets)


@dataclass(frozen=True)
class Corpus:
    """A data set as its source gives it."""

    splits: dict[str, Examples]
    """`train`, and where there are any, `test` and `unseen`."""
    signature: Signature
    tokenizer: str | None = None
    """The text of a tokenizer.json."""
    digest: str = ""
    site_names: list[str] = field(default_factory=list)
    """The name of each code in `Examples.sites`. Empty where the sites have only numbers."""
    notes: list[str] = field(default_factory=list)
    """Warnings from reading. They may quote cells, so they never leave a site."""
    has_repeated_ids: bool = False
    """Whether `task.id` has a say in which rows are held out."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The rows of each split's files, before any was left out for what it holds."""
    no_outcome: dict[str, int] = field(default_factory=dict)
    """The rows that were left out for having none: by site, or else under an empty name."""
    as_written: dict[str, dict[str, int]] = field(default_factory=dict)
    """Rows by value, for the columns whose values `task.schema` or `task.positive` has replaced. A
    column that the schema leaves out has none. Like the notes, they stay at the site."""


@dataclass(frozen=True)
class NewRows:
    """What is to be predicted."""

    examples: Examples
    copied: dict[str, list[str]] = field(default_factory=dict)
    """Columns that go beside the predictions: `file` for images, and `task.id` as it is typed."""
    cautions: list[str] | None = None
    """For tables, series and texts: each row's missing, unseen and far-out values, in words."""
