"""A linear model's summed loss, and that sum's gradient and Hessian, for Newton's method."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from conf.errors import BadInputError
from conf.schema import NonNegative
from strategies.queries.base import Shapes, Site
from strategies.queries.exact_fit import Design, ExactFit, design_of, is_thin
from task.data.examples import Examples
from task.data.splitting import units_of
from task.loading.own_rows import all_for_training
from task.models.head import LinearHead
from task.models.weights import Weights
from task.objectives.base import Objective
from task.regression.solver import across_outcomes
from task.regression.sums import Intercepts, Sums, fit_intercepts
from task.targets import is_ours
from task.training.batch import Batch
from task.training.trainer import Trainer

CHUNK_VALUES = 2**22

Rows = Sequence[tuple[Tensor, Tensor]]
"""Batches of features and labels."""


class Derivatives(ExactFit):
    support_ignores: ClassVar[Collection[str]] = ("coefficients", "is_clustered")

    coefficients: np.ndarray
    """A row for each outcome, with the bias last."""
    is_clustered: bool
    """Whether to add `spread`, the sum of the outer products of each patient's gradient."""
    is_of_every_row: bool = False
    """Whether the held-out rows count too."""
    site_penalty: NonNegative | None = None
    """If set, the site adds an intercept of its own to each output, under this ridge penalty."""

    def shapes(self) -> Shapes:
        outcomes, terms = self.coefficients.shape
        shapes = Sums.shapes(outcomes, terms, self.is_clustered) | {"counts": 2}
        return shapes | ({"intercepts": outcomes + 1} if self.site_penalty == 0 else {})

    def design(self, site: Site) -> Design:
        return design_of(site, self._examples(site))

    def needs_masking(self, site: Site) -> bool:
        """The sums of every row, less those of the training rows, are the held-out rows'."""
        if self.is_of_every_row:
            held_out = all_for_training(
                {**site.held_out, "train": site.examples.select(np.arange(0))}
            )
            if is_thin(design_of(site, held_out["train"]), site.min_rows):
                return True
        return super().needs_masking(site)

    def _examples(self, site: Site) -> Examples:
        if not self.is_of_every_row:
            return site.examples
        return all_for_training({"train": site.examples, **site.held_out})["train"]

    def compute(self, site: Site) -> Mapping[str, np.ndarray]:
        examples, objective, penalty = (
            self._examples(site),
            site.trainer.objective,
            self.site_penalty,
        )
        rows, units = rows_of(site.batches(examples)), units_of(examples)
        if is_coupled := _couples_rows(objective, examples):
            if self.is_clustered and objective.offers("likelihood"):
                raise BadInputError("cluster-robust errors need a loss that is a sum over rows")
            if penalty is not None:
                raise BadInputError("site_effect=intercept needs a loss that is a sum over rows")
            rows = [(torch.cat([x for x, _ in rows]), torch.cat([y for _, y in rows]))]
        free, answer = self.coefficients.copy(), {}
        answer["counts"] = np.array([len(units), len(np.unique(units))])
        if penalty is not None:
            own = own_intercepts(objective, free, rows, penalty)
            free[:, -1] += own.values
        sums = _sums(objective, free, rows, is_coupled, units if self.is_clustered else None)
        if penalty is not None:
            cost = penalty / 2 * own.values @ _across(objective) @ own.values
            sums = replace(sums, loss=sums.loss + cost).with_own_intercepts(-1, own.inverse)
        if penalty == 0:  # a site that lacks a class has no part in the mean
            answer["intercepts"] = np.append(own.values, 1) * (len(units) if own.are_finite else 0)
        return answer | sums.packed()

    def describe(self) -> str:
        return "the gradient and Hessian of a regression"


def rows_of(batches: Iterable[Batch]) -> Rows:
    return [(batch.features.cpu(), batch.labels.cpu()) for batch in batches]


def free_outputs(objective: Objective) -> int:
    """Return how many have coefficients. A first class is a reference, whose output stays 0."""
    if objective.offers("likelihood"):
        return len(objective.likelihood().outcomes)
    return objective.outputs


def own_intercepts(
    objective: Objective, free: np.ndarray, rows: Rows, penalty: float
) -> Intercepts:
    """Return what these rows would add to the bias, the last of the `free` coefficients."""
    weights, stiffness = torch.tensor(free), penalty * _across(objective)
    outputs = torch.cat([_with_bias(features) @ weights.T for features, _ in rows])
    labels, ones = torch.cat([labels for _, labels in rows]), torch.ones(len(outputs), 1).double()

    def derivatives(own: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        sums, pull = (
            _derivatives(objective, outputs + torch.tensor(own), ones, labels)[1],
            stiffness @ own,
        )
        return sums.loss + own @ pull / 2, sums.gradient[:, 0] + pull, sums.hessian + stiffness

    return fit_intercepts(derivatives, np.zeros(len(free)), len(labels))


def with_own_intercepts(
    trainer: Trainer, weights: Weights, batches: Iterable[Batch], penalty: float
) -> Weights:
    """Return the weights with the head's bias refitted to these rows."""
    head, objective = LinearHead.of(trainer.layout, "site_effect=intercept"), trainer.objective
    if not head.has_bias:
        raise BadInputError("site_effect=intercept needs a model with an intercept")
    read = head.read(weights).astype(np.float64)
    read = np.pad(read, [(0, 0), (objective.outputs - read.shape[1], 0)])
    count, rows = free_outputs(objective), rows_of(batches)
    free = read[:, -count:] - (read[:, :1] if count < objective.outputs else 0)
    own = own_intercepts(objective, free.T, rows, penalty)
    if not own.are_finite:  # it lacks a class, which must stay possible
        own = own_intercepts(objective, free.T, rows, 1.0)
    read[-1, -count:] += own.values
    return head.written(weights, read)


def _across(objective: Objective) -> np.ndarray:
    count = free_outputs(objective)
    return across_outcomes(count, count < objective.outputs)


def _with_bias(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features.double(), (0, 1), value=1.0)


def _sums(
    objective: Objective, free: np.ndarray, rows: Rows, is_coupled: bool, units: np.ndarray | None
) -> Sums:
    weights, done = torch.tensor(free), 0
    by_unit = weights.new_zeros(0 if units is None else units.max() + 1, free.size)

    def of_chunk(inputs: Tensor, labels: Tensor) -> Sums:
        nonlocal done
        slopes, sums = _derivatives(objective, inputs @ weights.T, inputs, labels, is_coupled)
        if units is not None:
            each = (slopes[:, :, None] * inputs[:, None]).flatten(1)
            by_unit.index_add_(0, torch.tensor(units[done : (done := done + len(each))]), each)
        return sums

    size = len(rows[0][1]) if is_coupled else max(1, CHUNK_VALUES // free.size)
    chunks = (
        of_chunk(*chunk)
        for features, labels in rows
        for chunk in zip(_with_bias(features).split(size), labels.split(size), strict=True)
    )
    sums: Sums = functools.reduce(operator.add, chunks)
    return sums if units is None else replace(sums, spread=(by_unit.T @ by_unit).numpy())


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
    objective: Objective, outputs: Tensor, inputs: Tensor, labels: Tensor, is_coupled: bool = False
) -> tuple[Tensor, Sums]:
    outputs = outputs.requires_grad_()
    whole = torch.nn.functional.pad(outputs, (objective.outputs - outputs.shape[1], 0))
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
    gradient, hessian, squares = slopes.T @ inputs, torch.cat(blocks), slopes.square().sum(0)
    return slopes, Sums(loss.item(), gradient.numpy(), hessian.numpy(), squares.numpy())
