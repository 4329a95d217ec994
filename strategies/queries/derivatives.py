"""A linear model's summed loss, and that sum's gradient and Hessian, for Newton's method."""

from collections.abc import Collection, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from strategies.queries.base import Shapes, Site
from strategies.queries.exact_fit import Design, ExactFit, design_of
from task.data.splitting import units_of
from task.objectives.base import Objective

CHUNK_VALUES, VAST = 2**22, 1e30


class Derivatives(ExactFit):
    support_ignores: ClassVar[Collection[str]] = ("coefficients", "is_clustered")

    coefficients: np.ndarray
    """A row for each outcome, with the bias last."""
    is_clustered: bool
    """Whether to add `spread`, the sum of the outer products of each patient's gradient."""

    def shapes(self) -> Shapes:
        size = self.coefficients.size
        triangles = ["hessian", "spread"] if self.is_clustered else ["hessian"]
        return {
            **dict.fromkeys(triangles, size * (size + 1) // 2),
            "loss": 1,
            "gradient": self.coefficients.shape,
            "squares": len(self.coefficients),
            "units": 1,
        }

    def design(self, site: Site) -> Design:
        return design_of(site)

    def compute(self, site: Site) -> Mapping[str, Tensor]:
        free, objective = torch.tensor(self.coefficients), site.trainer.objective
        size, sums = max(1, CHUNK_VALUES // free.numel()), dict[str, Tensor]()
        units, done = torch.tensor(units_of(site.examples)), 0
        count = len(units.unique())
        by_unit = free.new_zeros(count if self.is_clustered else 0, free.numel())
        for batch in site.batches():
            inputs = torch.nn.functional.pad(batch.features.cpu().double(), (0, 1), value=1.0)
            for rows in zip(inputs.split(size), batch.labels.cpu().split(size), strict=True):
                slopes, parts = _derivatives(objective, free, *rows)
                sums = {k: v + sums.get(k, 0) for k, v in parts.items()}
                if self.is_clustered:
                    each = (slopes[:, :, None] * rows[0][:, None]).flatten(1)
                    by_unit.index_add_(0, units[done : (done := done + len(each))], each)
        sums["units"] = free.new_tensor([count])
        if self.is_clustered:
            sums["spread"] = (by_unit.T @ by_unit)[*torch.tril_indices(free.numel(), free.numel())]
        sums["hessian"] = sums["hessian"][*torch.tril_indices(*sums["hessian"].shape)]
        if all(value.abs().max() < VAST for value in sums.values()):
            return sums
        # The step overshot.
        return {k: torch.full_like(v, VAST if k == "loss" else 0) for k, v in sums.items()}

    def describe(self) -> str:
        return "the gradient and Hessian of a regression"


@torch.enable_grad()
def _derivatives(
    objective: Objective, free: Tensor, inputs: Tensor, labels: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    outputs = (inputs @ free.T).requires_grad_()
    whole = torch.nn.functional.pad(outputs, (objective.outputs - len(free), 0))
    labels = labels.double() if labels.is_floating_point() else labels
    loss = objective.loss(whole, labels) * len(labels)
    [slopes] = torch.autograd.grad(loss, outputs, create_graph=True)
    blocks = []
    for slope in slopes.sum(0):  # a row's loss depends on its own outputs alone
        [bends] = torch.autograd.grad(slope, outputs, retain_graph=True, materialize_grads=True)
        blocks.append(inputs.T @ (bends[:, :, None] * inputs[:, None]).flatten(1))
    slopes = slopes.detach()
    return slopes, {
        "loss": loss.detach()[None],
        "gradient": slopes.T @ inputs,
        "hessian": torch.cat(blocks),
        "squares": slopes.square().sum(0),
    }
