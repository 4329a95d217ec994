"""A linear model's summed loss, and that sum's gradient and Hessian, for Newton's method."""

from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from conf.errors import BadInputError
from strategies.queries.base import Shapes, Site
from strategies.queries.exact_fit import Design, ExactFit, design_of
from task.data.examples import Examples
from task.data.splitting import units_of
from task.objectives.base import Objective
from task.targets import is_ours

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
        batches: Iterable[tuple[Tensor, Tensor]] = (
            (batch.features.cpu(), batch.labels.cpu()) for batch in site.batches()
        )
        if is_coupled := _couples_rows(objective, site.examples):
            if self.is_clustered and objective.offers("likelihood"):
                raise BadInputError("cluster-robust errors need a loss that is a sum over rows")
            features, labels = map(torch.cat, zip(*batches, strict=True))
            batches, size = [(features, labels)], len(labels)
        for features, labels in batches:
            inputs = torch.nn.functional.pad(features.double(), (0, 1), value=1.0)
            for rows in zip(inputs.split(size), labels.split(size), strict=True):
                slopes, parts = _derivatives(objective, free, *rows, is_coupled)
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
def _couples_rows(objective: Objective, examples: Examples) -> bool:
    """Whether a row's slope depends on other rows' outputs, as through Cox's risk sets."""
    if is_ours(type(objective)):
        return False
    labels, random = torch.tensor(examples.labels), torch.Generator().manual_seed(0)
    outputs, nudge = torch.rand(2, len(labels), objective.outputs, generator=random).double()
    labels = labels.double() if labels.is_floating_point() else labels
    loss = objective.loss(outputs.requires_grad_(), labels)
    [slopes] = torch.autograd.grad(loss, outputs, create_graph=True)
    is_still = torch.rand(len(labels), generator=random) < 0.5
    nudge[is_still] = 0
    [bends] = torch.autograd.grad(slopes, outputs, nudge, materialize_grads=True)
    return bool(bends[is_still].any())


@torch.enable_grad()
def _derivatives(
    objective: Objective, free: Tensor, inputs: Tensor, labels: Tensor, is_coupled: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    outputs = (inputs @ free.T).requires_grad_()
    whole = torch.nn.functional.pad(outputs, (objective.outputs - len(free), 0))
    labels = labels.double() if labels.is_floating_point() else labels
    loss = objective.loss(whole, labels) * len(labels)
    [slopes] = torch.autograd.grad(loss, outputs, create_graph=True)
    blocks = []
    # Where rows are independent, one pass gives every row's curvature in an output. Otherwise it
    # takes a pass for each coefficient.
    for slope in (slopes.T @ inputs).ravel() if is_coupled else slopes.sum(0):
        [bends] = torch.autograd.grad(slope, outputs, retain_graph=True, materialize_grads=True)
        if is_coupled:
            blocks.append((bends.T @ inputs).reshape(1, -1))
        else:
            blocks.append(inputs.T @ (bends[:, :, None] * inputs[:, None]).flatten(1))
    slopes = slopes.detach()
    return slopes, {
        "loss": loss.detach()[None],
        "gradient": slopes.T @ inputs,
        "hessian": torch.cat(blocks),
        "squares": slopes.square().sum(0),
    }
