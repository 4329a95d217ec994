"""What the author of a new kind of target writes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from task.data.signature import Column
from task.files import Arrays
from task.objectives.capabilities import Capabilities
from task.objectives.defaults import Defaults


class Objective(Defaults, Capabilities, ABC):
    """One kind of target: its labels, its loss, its scores, and how a prediction is written.

    Choose it with `task.target=MODULE.CLASS`. Only `loss` is required. Scores come in two stages,
    a `tally` of sums and the `scores` that follow from it, so that adding up the sites' tallies
    gives exactly the scores of their pooled rows.

    The methods here are all that most targets need. It inherits `Defaults`, which suit any target,
    and `Capabilities`, which a run asks for by name when a setting needs one.
    """

    reads_text: ClassVar[bool] = False
    """Whether the label column holds names. Otherwise the label columns hold numbers."""
    reads_lists: ClassVar[bool] = False
    """Whether a row has any number of those names. Each cell then arrives as a JSON list."""
    headline: ClassVar[str] = "loss"
    """The score that a run shows, and that methods are compared by, unless `metric` is set."""
    lower_is_better: ClassVar[Sequence[str]] = ()
    """The scores that are errors. `loss` always is."""
    task: Any
    """The run's `task.*` settings."""

    def __init__(
        self,
        classes: Sequence[str] = (),
        targets: Sequence[Column] = (),
        standardize: bool = False,
        has_event: bool = False,
    ) -> None:
        self.classes = classes
        """The label names of all sites, if the labels are text."""
        self.targets = targets
        """The `name`, `mean` and `sd` of each label column, if the labels are numbers."""
        self.standardize = standardize
        """The value of `task.standardize`."""
        self.has_event = has_event
        """Whether `task.positive` has made the second class the event."""
        self.metric = self.headline
        """The score that this run follows."""

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of a batch."""

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        """Return sums over these rows, of fixed shapes. `rows` and `loss` are added for you."""
        return {}

    def scores(self, tally: Arrays) -> dict[str, Any]:
        """Return the scores of the rows behind a tally. `loss` is added for you."""
        return {}

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        """Return the columns that `undrift predict` writes: by default `output_0` and so on."""
        return {f"output_{n}": column for n, column in enumerate(outputs.T)}

    @property
    def outputs(self) -> int:
        """How many outputs the model needs: by default one for each class or label column."""
        return len(self.classes or self.targets)

    def encode(self, cells: np.ndarray) -> np.ndarray:
        """Return what `loss` gets as labels: by default class numbers, or float32 rows."""
        if not self.reads_text:
            return cells.astype(np.float32)
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places[cell] for cell in cells], np.int64)

    def __init_subclass__(cls) -> None:
        for hook, sources in _DEPENDS_ON.items():
            nearest = next(vars(c) for c in cls.__mro__ if {hook, *sources} & vars(c).keys())
            if hook not in nearest and getattr(cls, hook) is not getattr(Objective, hook):
                setattr(cls, hook, getattr(Objective, hook))


_DEPENDS_ON = {
    "trees": ("loss", "encode"),
    "answer": ("columns",),
    "for_transformers": ("columns",),
    "loss_and_slope": ("loss",),
    "regression_targets": ("loss",),
    "likelihood": ("loss",),
    "cells": ("tally", "scores"),
    "headlines": ("tally", "scores", "headline"),
}
"""A subclass that replaces one of these sources does not inherit the hook, which would be stale."""
