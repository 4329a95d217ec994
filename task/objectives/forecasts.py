"""`task=series`: the next values of a series."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from conf.schema import Series
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.defaults import PredictionRequest
from task.objectives.numbers import Numbers


class Forecasts(Numbers):
    """Labels and outputs are changes from the last known value, so zeros repeat that value."""

    lower_is_better: ClassVar[Sequence[str]] = ("rmse", "mae", "last_value_rmse")
    likelihood = Objective.likelihood  # windows overlap, so they are not independent rows
    task: Series

    @property
    def outputs(self) -> int:
        return self.task.horizon

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        errors = np.abs(outputs - labels.astype(np.float64))
        sums = np.array([term.sum() for term in (errors, errors**2, labels.astype(float) ** 2)])
        return {"sums": sums, "loss": sums[1] / 2}

    def scores(self, tally: Arrays) -> dict[str, Any]:
        absolute, squared, unchanged = tally["sums"] / (tally["rows"] * self.outputs)
        scores = {"rmse": squared**0.5, "mae": absolute, "last_value_rmse": unchanged**0.5}
        return {name: score * self.scale[0] for name, score in scores.items()}

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        values = outputs * self.scale + self.shift
        return {f"prediction_{step + 1}": column for step, column in enumerate(values.T)}

    def respond(self, request: PredictionRequest) -> Mapping[str, Sequence[Any] | np.ndarray]:
        return self.columns(request.outputs + request.examples.take().inputs[:, -1, :1])

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        return np.zeros(self.outputs)
