"""Labelled examples in memory, and the shape that a model for them must have."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conf.schema import Settings


class Signature(Settings):
    """What a model needs to know of the data, and what all clients must agree on."""

    classes: list[str]
    width: int
    """Features in an example, or tokens in the vocabulary."""
    encoding: str = ""
    """A digest of the tokenizer, if there is one."""


@dataclass(frozen=True)
class Examples:
    """Rows of features, or texts whose tokens lie end to end with no padding."""

    inputs: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray | None = None
    """For text: example i is `inputs[offsets[i]:offsets[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Self:
        if self.offsets is None:
            return type(self)(self.inputs[rows], self.labels[rows])
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return type(self)(self.inputs[positions], self.labels[rows], offsets)

    def relabel(self, old: list[str], new: list[str]) -> Self:
        """Number the labels by their place in `new`."""
        places = np.array([new.index(name) for name in old])
        return replace(self, labels=places[self.labels])


@dataclass(frozen=True)
class Corpus:
    """A data set as its source gives it."""

    train: Examples
    test: Examples | None
    signature: Signature
    tokenizer: str | None = None
    """The text of a tokenizer.json."""


def sort_classes(names: set[str]) -> list[str]:
    """Order labels as numbers if they all are, otherwise as text."""
    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names)
