"""Poisson regression, for a label that counts events. Use it with `task.target=counts.Poisson`."""

from typing import Any

import numpy as np
from torch import Tensor

import undrift


class Poisson(undrift.Objective):
    """The model's output is the logarithm of the expected count."""

    headline = "mae"
    lower_is_better = ("mae",)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.exp() - labels * outputs).mean()

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        return {"error": np.abs(np.exp(outputs) - labels).sum()}

    def scores(self, tally: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"mae": tally["error"] / tally["rows"]}

    def columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"expected_count": np.exp(outputs[:, 0])}
