"""The base of every kind of target."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.data.signature import Column
from task.files import Arrays

TENTHS = 10

Fitted = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Likelihood:
    """How to read the coefficients of a linear model that minimises a negative log-likelihood."""

    outcomes: Sequence[str]
    """A name for each output. With one too few, the first output is a reference that stays 0."""
    ratio: str = ""
    """What the exponential of a coefficient is called, if it means anything."""
    has_noise: bool = False
    """Whether the loss is half the squared error, whose variance must be estimated."""
    scale: Any = 1.0
    shift: Any = 0.0
    """In the data's units, an output is `output * scale + shift`."""


@dataclass(frozen=True)
class Request:
    """New examples to predict, and the means to."""

    examples: Examples
    compute: Callable[[], np.ndarray]
    model: Callable[[], Any]
    """Returns the network, with the weights of the first of the predictor's `models`."""
    models: int
    tokenizer: str | None

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        return self.compute()


class Objective(ABC):
    """One kind of target: its labels, its loss, its scores, and how a prediction is written.

    Only `loss` is required. Scores come in two stages, a tally of sums and the scores that follow
    from it, so that adding up the sites' tallies gives exactly the scores of their pooled rows.
    """

    reads_text: ClassVar[bool] = False
    """Whether the label column holds names. Otherwise it holds numbers."""
    reads_lists: ClassVar[bool] = False
    """Whether a row has any number of those names."""
    headline: ClassVar[str] = "loss"
    """The score that a run shows, and that methods are compared by, unless `metric` is set."""
    lower_is_better: ClassVar[Sequence[str]] = ()
    """The scores that are errors. `loss` always is."""
    number_format: ClassVar[str] = ".8g"
    """Of the numbers in `columns`, when they are written as text."""
    task: Any
    """The run's `task.*` settings."""
    class_weights: Sequence[float] = ()
    """Those that the model was trained with, if any."""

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
        """The name, mean and deviation of each label column, if the labels are numbers."""
        self.standardize = standardize
        self.has_event = has_event
        """Whether `task.positive` has made the second class the event."""
        self.metric = self.headline
        """The score that this run follows."""

    def __init_subclass__(cls) -> None:
        # A parent's shortcut knows nothing of new code.
        for shortcut, sources in _SHORTCUTS.items():
            nearest = next(vars(c) for c in cls.__mro__ if {shortcut, *sources} & vars(c).keys())
            if shortcut not in nearest:
                setattr(cls, shortcut, getattr(Objective, shortcut))

    @property
    def outputs(self) -> int:
        """How many outputs the model needs."""
        return len(self.classes or self.targets)

    @classmethod
    def names(cls, cells: Sequence[str]) -> list[str]:
        """Return the label names that occur in these distinct cells of text."""
        return list(cells)

    def encode(self, cells: np.ndarray) -> np.ndarray:
        """Return what `loss` gets as labels, from texts or from rows of numbers."""
        if not self.reads_text:
            return cells.astype(np.float32)
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places[cell] for cell in cells], np.int64)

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
        """Return the columns that `undrift predict` writes."""
        return {f"output_{n}": column for n, column in enumerate(outputs.T)}

    # The rest have defaults that suit any target.

    def respond(self, request: Request) -> Mapping[str, Sequence[Any] | np.ndarray]:
        """Return `columns`, for a target whose predictions need more than the outputs."""
        return self.columns(request.outputs)

    def curves(self, tally: Arrays) -> Mapping[str, Any]:
        """Return curves to plot, each as named columns of numbers."""
        return {}

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        """Return the outputs that suit every row best, given all clients' `label_counts`."""
        return None

    def shaped(self, outputs: Tensor) -> Tensor:
        """Return a model's outputs with one axis for the rows and a last one for `outputs`."""
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def is_possible(self, tally: Arrays) -> bool:
        """Whether any rows could give a tally that a client has sent."""
        return True

    def is_possible_score(self, score: float) -> bool:
        return True

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        """Return how many rows have each label, or one count of all rows."""
        return np.array([len(labels)])

    def support(self, labels: np.ndarray) -> np.ndarray:
        """Return how many rows have each label, where a row may count for several."""
        return self.label_counts(labels)

    def strata(self, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
        """Number each row's kind, which skewed partitions deal out unevenly."""
        first, reference = (
            labels.reshape(len(labels), training[0].size),
            training.reshape(len(training), -1),
        )
        return np.searchsorted(
            np.quantile(reference[:, 0], np.arange(1, TENTHS) / TENTHS), first[:, 0]
        )

    def strata_names(self) -> list[str]:
        return [f"tenth {n + 1}" for n in range(TENTHS)]

    def mix(self, outputs: Tensor, shares: Tensor) -> Tensor:
        """Return the outputs of an ensemble. Both arguments have a first axis of models."""
        return (outputs * shares.view(*shares.shape, *[1] * (outputs.ndim - 2))).sum(0)

    def loss_and_slope(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A shortcut: the loss, and its gradient in the outputs, which it may overwrite."""
        with torch.enable_grad():
            loss = self.loss(outputs.requires_grad_(), labels)
        return loss.detach(), torch.autograd.grad(loss, outputs)[0]

    def headlines(self, labels: np.ndarray, outputs: np.ndarray, owners: np.ndarray) -> Any:
        """A shortcut: the headline score of each owner's rows at once, or None."""
        return None

    def row_weights(self, labels: Tensor) -> Tensor | None:
        """For `refit`: return how much each row counts, if not all alike. 0 leaves one out."""
        return None

    def calibrations(self, means: np.ndarray, explained: float) -> Sequence[tuple[float, Any]]:
        """For `refit`: return scales and shifts of the regression to try, the most cautious first.

        It has these `means` of the targets, and explains this share of their variance.
        """
        return [(1.0, 0.0)]

    # Some settings need one of these, and are refused for a target that lacks it.

    def balance(self, counts: Sequence[int]) -> None:
        """For `local.class_weights`: weigh the loss, given every client's `label_counts`."""
        raise NotImplementedError

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        """For `attack=label_flip`: return wrong labels."""
        raise NotImplementedError

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        """For `undrift export`: return the named outputs of the exported model."""
        raise NotImplementedError

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        """For `--format huggingface`: return config keys, and the outputs' scale and shift."""
        raise NotImplementedError

    def regression_targets(self, labels: Tensor) -> Tensor:
        """For `refit`: return what to fit the outputs to by least squares, in their shape."""
        raise NotImplementedError

    def likelihood(self) -> Likelihood:
        """For the intervals of `strategy=newton`, if `loss` is a negative log-likelihood."""
        raise NotImplementedError

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        """For distillation: return a teacher's outputs as labels that `loss` takes."""
        raise NotImplementedError

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        """For routing between models: return how sure each row's prediction is, from 0 to 1."""
        raise NotImplementedError

    def probabilities(self, outputs: np.ndarray) -> Mapping[str, np.ndarray]:
        """For `predict --probabilities`: return a column for each label."""
        raise NotImplementedError

    def cells(self, labels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """For private sites' scores: count the rows in cells, with each row in exactly one."""
        raise NotImplementedError

    def cell_scores(self, counts: np.ndarray) -> dict[str, Any]:
        """Return the scores that follow from those counts, which noise has made fractional."""
        raise NotImplementedError

    def trees(self, inputs: np.ndarray, labels: np.ndarray, **settings: Any) -> Fitted:
        """For `choose`: fit scikit-learn's boosted trees, and return what gives their outputs."""
        raise NotImplementedError

    @classmethod
    def offers(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Objective, method)


_SHORTCUTS = {
    "trees": ("loss", "encode"),
    "answer": ("columns",),
    "for_transformers": ("columns",),
    "loss_and_slope": ("loss",),
    "regression_targets": ("loss",),
    "likelihood": ("loss",),
    "cells": ("tally", "scores"),
    "headlines": ("tally", "scores", "headline"),
}


def mean_by_owner(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """NaN for an owner that has no rows."""
    with np.errstate(invalid="ignore"):
        return np.bincount(owners, values) / np.bincount(owners)
