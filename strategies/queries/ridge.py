"""The two queries of `refit=ridge`: a regression's sums, and its loss at each calibration."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from strategies.queries.base import Query, Shapes, Site
from strategies.queries.exact_fit import Design, ExactFit, design_of
from task.data.examples import Examples
from task.files import Arrays
from task.models.head import LinearHead
from task.objectives.base import Objective
from task.training.batch import Batch

SETTING = "refit=ridge"

Rows = tuple[Tensor, Tensor, Tensor]
"""Features, targets and weights, in float64."""


class RidgeSums(ExactFit):
    outputs: int

    def shapes(self) -> Shapes:
        """A 1 follows the features. Their products are symmetric, so one triangle is sent."""
        size = len(self.terms) + 1
        products: Shapes = {"products": size * (size + 1) // 2, "cross": (size, self.outputs)}
        return {**products, "squares": 1, "rows": 2}

    def design(self, site: Site) -> Design:
        return design_of(site)

    def support(self, site: Site) -> Mapping[str, np.ndarray]:
        """A network's unit that few rows excite is no column, and must not refuse the refit."""
        people = np.array([site.examples.count_people()])
        return {"terms": np.zeros(len(self.terms)), "people": people}

    def compute(self, site: Site) -> Arrays:
        objective = site.trainer.objective
        batches = (_rows(batch, objective) for batch in _batches(site, site.examples))
        sums = sums_of(batches, len(self.terms), self.outputs)
        return sums | {"rows": np.array([len(site.examples), len(site.held_out["val"])])}

    def describe(self) -> str:
        return "the sums of a ridge regression"


class CalibrationLosses(Query):
    regression: np.ndarray
    scales: np.ndarray
    shifts: np.ndarray
    is_held_out: bool
    leverage: float

    def shapes(self) -> Shapes:
        return {"losses": len(self.scales)}

    def support(self, site: Site) -> dict[str, int]:
        return {"losses": self._examples(site).count_people()}

    def compute(self, site: Site) -> Arrays:
        objective, losses = site.trainer.objective, np.zeros(len(self.scales))
        regression, scales, shifts = map(torch.tensor, (self.regression, self.scales, self.shifts))
        for batch in _batches(site, self._examples(site)):
            features, targets, _ = _rows(batch, objective)
            # What the regression would give a row that it had not seen.
            fitted = features @ regression[:-1] + regression[-1] - self.leverage * targets
            fitted = fitted / (1 - self.leverage)
            for n, (scale, shift) in enumerate(zip(scales, shifts, strict=True)):
                outputs = (scale * fitted + shift).to(batch.outputs).view_as(batch.outputs)
                losses[n] += len(batch.labels) * float(objective.loss(outputs, batch.labels))
        return {"losses": losses}

    def describe(self) -> str:
        return "the losses of a refitted head"

    def _examples(self, site: Site) -> Examples:
        return site.held_out["val"] if self.is_held_out else site.examples


def sums_of(batches: Iterable[Rows], width: int, outputs: int) -> Arrays:
    sizes = ((width + 1, width + 1), (width + 1, outputs), (1,))
    products, cross, squares = (torch.zeros(size, dtype=torch.float64) for size in sizes)
    for features, targets, weights in batches:
        features = torch.nn.functional.pad(features, (0, 1), value=1.0)
        weighted = (features * weights[:, None]).T
        products.addmm_(weighted, features)
        cross.addmm_(weighted, targets)
        squares += weights @ targets.square().sum(1)
    triangle = products.numpy()[np.tri(width + 1, dtype=bool)]
    return {"products": triangle, "cross": cross.numpy(), "squares": squares.numpy()}


def _batches(site: Site, examples: Examples) -> Iterator[Batch]:
    head = LinearHead.of(site.trainer.layout, SETTING)
    for n, batch in enumerate(site.batches(examples)):
        if not n:  # the server could not, if the model rejects dummy examples
            head.check(site.trainer.objective, batch.outputs, batch.features, site.weights)
        yield batch


def _rows(batch: Batch, objective: Objective) -> Rows:
    """Where the outputs are a sequence, each of its places is a row."""

    def flat(values: Tensor, width: int) -> Tensor:
        return values.reshape(-1, width).cpu().double()

    targets = flat(objective.regression_targets(batch.labels), objective.outputs)
    weights = objective.row_weights(batch.labels)
    return (
        flat(batch.features, batch.features.shape[-1]),
        targets,
        targets.new_ones(len(targets)) if weights is None else flat(weights, 1)[:, 0],
    )
