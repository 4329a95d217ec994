"""`task.target=number`: regression."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from task.data import features
from task.data.people import is_small, people_apart
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.capabilities import Fitted, Likelihood
from task.objectives.defaults import TalliedRows, mean_by_owner


class Numbers(Objective):
    """`task.target=number`: half the squared error. A prediction is `output * scale + shift`."""

    headline: ClassVar[str] = "rmse"
    lower_is_better: ClassVar[Sequence[str]] = ("rmse", "mae")

    @functools.cached_property
    def shift(self) -> np.ndarray:
        return features.scaling(self.targets, self.standardize)[0]

    @functools.cached_property
    def scale(self) -> np.ndarray:
        return features.scaling(self.targets, self.standardize)[1]

    def encode(self, cells: np.ndarray) -> np.ndarray:
        return super().encode((cells - self.shift) / self.scale)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().sum() / (2 * len(labels))

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        targets = labels.astype(np.float64)
        errors = np.abs(outputs - targets)
        sums = np.array([term.sum(0) for term in (errors, errors**2, targets, targets**2)])
        return {"sums": sums, "loss": sums[1].sum() / 2}

    def scores(self, tally: Arrays) -> dict[str, Any]:
        absolute, squared, mean, mean_square = tally["sums"] / tally["rows"]
        scores = {
            "rmse": np.sqrt(np.mean(squared * self.scale**2)),
            "mae": np.mean(absolute * self.scale),
        }
        variance = (mean_square - mean**2).sum()
        varies = variance > features.ROUNDING * mean_square.sum()
        return scores | {"r2": 1 - squared.sum() / variance if varies else np.nan}

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        names = [f"prediction_{target.name}" for target in self.targets]
        numbers = outputs * self.scale + self.shift
        return dict(zip(names if len(names) > 1 else ["prediction"], numbers.T, strict=True))

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        if not all(target.count for target in self.targets):  # then their true means are unknown
            return None
        return self.encode(np.array([target.mean for target in self.targets]))

    def protected(self, tally: Arrays, rows: TalliedRows) -> tuple[Arrays, bool]:
        """The sums of a number that few people differ in would give theirs."""
        each = rows.labels.reshape(len(rows.labels), -1).T
        if is_small(np.array([people_apart(rows.persons, v) for v in each]), rows.min_rows).any():
            return {name: np.zeros_like(sums) for name, sums in tally.items()}, True
        return tally, False

    def is_possible(self, tally: Arrays) -> bool:
        return bool((tally["sums"][:2] >= 0).all())

    def is_possible_score(self, score: float) -> bool:
        return self.metric != "rmse" or score >= 0

    def loss_and_slope(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        errors = outputs.sub_(labels)
        slope = errors / len(labels)
        return errors.mul_(slope).sum().div_(2), slope

    def headlines(self, labels: np.ndarray, outputs: np.ndarray, owners: np.ndarray) -> Any:
        return np.sqrt(mean_by_owner((((outputs - labels) * self.scale) ** 2).mean(1), owners))

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        numbers = outputs * outputs.new_tensor(self.scale) + outputs.new_tensor(self.shift)
        return {"prediction": numbers[:, 0] if len(self.targets) == 1 else numbers}

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        names = dict(enumerate(target.name for target in self.targets))
        return {"problem_type": "regression", "id2label": names}, self.scale, self.shift

    def regression_targets(self, labels: Tensor) -> Tensor:
        return labels

    def likelihood(self) -> Likelihood:
        names = [target.title or target.name for target in self.targets]
        return Likelihood(names, has_noise=True, scale=self.scale, shift=self.shift)

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def trees(self, inputs: np.ndarray, labels: np.ndarray, **settings: Any) -> Fitted:
        from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

        each = [HistGradientBoostingRegressor(**settings).fit(inputs, y) for y in labels.T]
        return lambda rows: np.column_stack([t.predict(rows) for t in each]).astype(np.float32)
