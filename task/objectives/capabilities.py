"""The hooks of an Objective that only some settings need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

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


class Capabilities:
    """A setting that needs one of these is refused before round 1 if the Objective lacks it.

    The message names the method, so write one only when you are asked to.
    """

    @classmethod
    def offers(cls, method: str) -> bool:
        """Whether this Objective defines the method of that name."""
        return getattr(cls, method) is not getattr(Capabilities, method)

    def balance(self, counts: Sequence[int]) -> None:
        """For `local.class_weights`: weight the loss, given all clients' `label_counts`."""
        raise NotImplementedError

    def probabilities(self, outputs: np.ndarray) -> Mapping[str, np.ndarray]:
        """For `predict --probabilities`: return a column for each label."""
        raise NotImplementedError

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        """For `attack=label_flip`: return wrong labels."""
        raise NotImplementedError

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        """For `export --format onnx`: return the exported model's outputs, by name.

        A subclass with its own `columns` does not inherit it.
        """
        raise NotImplementedError

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        """For `export --format huggingface`: return config keys, and the outputs' scale and shift.

        A subclass with its own `columns` does not inherit it.
        """
        raise NotImplementedError

    def regression_targets(self, labels: Tensor) -> Tensor:
        """For `refit=ridge`: return what to fit the outputs to by least squares, in their shape.

        A subclass with its own `loss` does not inherit it.
        """
        raise NotImplementedError

    def likelihood(self) -> Likelihood:
        """For the intervals of `strategy=newton`, if `loss` is a negative log-likelihood.

        Without it the coefficients have no intervals. A subclass with its own `loss` does not
        inherit it.
        """
        raise NotImplementedError

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        """For `strategy=fedbe`: return a teacher's outputs as labels that `loss` takes."""
        raise NotImplementedError

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        """For FedPrism's `strategy.routing`: return how sure each prediction is, from 0 to 1."""
        raise NotImplementedError

    def cells(self, labels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """For real sites' private scores: return an array that counts each row in exactly one cell.

        Without it those scores are left out.
        """
        raise NotImplementedError

    def cell_scores(self, counts: np.ndarray) -> dict[str, Any]:
        """Return the scores that follow from `cells`, whose counts noise has made fractional.

        One whose 95% margin is over 0.25, and over a quarter of itself, is withheld.
        """
        raise NotImplementedError

    def trees(self, inputs: np.ndarray, labels: np.ndarray, **settings: Any) -> Fitted:
        """For `choose`: fit boosted trees, and return a function from inputs to outputs.

        The `settings` are scikit-learn's. Without it the reference `pooled_trees` is left out.
        """
        raise NotImplementedError
