"""The hooks of an Objective that need no thought, since their defaults suit any target."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.data.people import is_small
from task.files import Arrays

DECILES = 10


@dataclass(frozen=True)
class PredictionRequest:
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


class TalliedRows(NamedTuple):
    labels: np.ndarray
    outputs: np.ndarray
    persons: np.ndarray | None
    """A number for each row's person. None if each row is one."""
    min_rows: int


def mean_outputs(outputs: Tensor, shares: Tensor) -> Tensor:
    return (outputs * shares.view(*shares.shape, *[1] * (outputs.ndim - 2))).sum(0)


class Defaults:
    """An Objective inherits these, and may override any."""

    loss: Callable[..., Tensor]
    columns: Callable[..., Mapping[str, Sequence[Any] | np.ndarray]]
    number_format: ClassVar[str] = ".8g"
    """The format of the numbers in `columns`, when they are written as text."""
    class_weights: Sequence[float] = ()
    """The weights that the model was trained with, if any."""

    # Reading labels and dealing them out

    @classmethod
    def names(cls, cells: Sequence[str]) -> list[str]:
        """Return the label names that occur in these distinct cells of text."""
        return list(cells)

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        """Return how many rows have each label: by default one count of all rows."""
        return np.array([len(labels)])

    def support(self, labels: np.ndarray) -> np.ndarray:
        """Return `label_counts` where a row may count for several. `policy.min_rows` reads it."""
        return self.label_counts(labels)

    def strata(self, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
        """Number each row's kind, which a skewed partition deals out unevenly.

        By default it is the label's decile among the `training` labels.
        """
        first = labels.reshape(len(labels), training[0].size)[:, 0]
        reference = training.reshape(len(training), -1)[:, 0]
        return np.searchsorted(np.quantile(reference, np.arange(1, DECILES) / DECILES), first)

    def strata_names(self) -> list[str]:
        """Return a name for each number that `strata` gives."""
        return [f"decile {n + 1}" for n in range(DECILES)]

    # Outputs

    def shaped(self, outputs: Tensor) -> Tensor:
        """Give a model's outputs the shape that `loss` takes: rows first, and outputs last."""
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def mix(self, outputs: Tensor, shares: Tensor) -> Tensor:
        """Return the outputs of an ensemble. Both arguments have a first axis of models."""
        return mean_outputs(outputs, shares)

    def respond(self, request: PredictionRequest) -> Mapping[str, Sequence[Any] | np.ndarray]:
        """Return `columns`, for predictions that need `request.examples` or `request.model()`."""
        return self.columns(request.outputs)

    # Scores

    def curves(self, tally: Arrays) -> Mapping[str, Any]:
        """Return the summary's `curves`, each as named columns of numbers: by default none."""
        return {}

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        """Return the best constant predictor's outputs, given all clients' `label_counts`."""
        return None

    def protected(self, tally: Arrays, rows: TalliedRows) -> tuple[Arrays, bool]:
        """Return a site's tally with no cell of too few people, and whether any score is lost.

        By default all of it is lost if any count of `support` is small.
        """
        if is_small(self.support(rows.labels), rows.min_rows).any():
            return {name: np.zeros_like(sums) for name, sums in tally.items()}, True
        return tally, False

    def is_possible(self, tally: Arrays) -> bool:
        """Whether any rows could give a tally that a site has sent. If not, it is left out."""
        return True

    def is_possible_score(self, score: float) -> bool:
        """Whether a site's own value of the run's metric could be true."""
        return True

    # Refitting the head

    def row_weights(self, labels: Tensor) -> Tensor | None:
        """Return how much each row counts in a refit, if not all alike. 0 leaves one out."""
        return None

    def calibrations(self, means: np.ndarray, explained: float) -> Sequence[tuple[float, Any]]:
        """Return scales and shifts of a refit's outputs to try, the most cautious first.

        The loss chooses among them. The refit's targets have these `means`, and it explains this
        share of their variance.
        """
        return [(1.0, 0.0)]

    # Faster forms. A parent's is dropped when you override what it stands for.

    def loss_and_slope(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A faster form of `loss` and its gradient in the outputs, which it may overwrite."""
        with torch.enable_grad():
            loss = self.loss(outputs.requires_grad_(), labels)
        return loss.detach(), torch.autograd.grad(loss, outputs)[0]

    def headlines(self, labels: np.ndarray, outputs: np.ndarray, owners: np.ndarray) -> Any:
        """A faster form of the `headline` score of each owner's rows, as an array, or None."""
        return None


def mean_by_owner(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """NaN for an owner that has no rows."""
    with np.errstate(invalid="ignore"):
        return np.bincount(owners, values) / np.bincount(owners)
