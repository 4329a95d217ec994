"""Local steps that an algorithm takes by its own rule. They use the plain dense path."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from conf.schema import Local
from task.models.weights import Layout, split_like
from task.training.adamw import AdamW

Gradients = Callable[[], tuple[Tensor, list[Tensor]]]
"""Gives a batch's loss and gradients, at the weights that the model holds."""
FlatGradient = Callable[[Tensor], tuple[Tensor, Tensor]]
"""The same at these flat weights, and as one vector."""


class Step:
    """One client's flat weights, and the batch that its next step is on."""

    def __init__(
        self, layout: Layout, start: np.ndarray, rate: float, local: Local, unfrozen: Sequence[int]
    ) -> None:
        self._parameters, self._unfrozen, self._momentum = (
            layout.tensors(),
            unfrozen,
            local.momentum,
        )
        self.rate = rate
        """The learning rate."""
        self.weights = self.tensor(start)
        """The trainable weights, as one flat tensor."""
        self.number = 0
        """Of the current step, from 1."""
        self._velocity = torch.zeros_like(self.weights)
        parts, moves = self.split(self.weights), set(unfrozen)
        self._frozen = {n: part.clone() for n, part in enumerate(parts) if n not in moves}
        self.decay, self._adamw = local.weight_decay, None
        if local.optimizer == "adamw":  # which decays apart from the gradient
            self.decay, self._adamw = 0.0, AdamW([self.weights], rate, local.weight_decay)

    def tensor(self, vector: np.ndarray) -> Tensor:
        """Return a float32 copy on the model's device."""
        return torch.tensor(vector, dtype=torch.float32, device=self._parameters[0].device)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return a view for each of the model's trainable tensors."""
        return split_like(vector, self._parameters)

    def gradient(self, at: Tensor | None = None) -> Tensor:
        """Return this batch's gradient, clipped and decayed, at `at` or at the weights.

        Every call in a step sees the same dropout, and only the first moves BatchNorm's statistics.
        """
        loss, gradient = self._gradient(self.weights if at is None else at)
        self._losses.append(loss)
        return gradient

    def flat_gradient(self, compute: Gradients, at: Tensor) -> tuple[Tensor, Tensor]:
        self.load(at)
        loss, gradients = compute()
        if not self._frozen:
            return loss, _flat(gradients).add_(at, alpha=self.decay)
        whole = torch.zeros_like(self.weights)
        parts, places = self.split(whole), self.split(at)
        for n, gradient in zip(self._unfrozen, gradients, strict=True):
            parts[n].copy_(gradient.to_dense()).add_(places[n], alpha=self.decay)
        return loss, whole

    def descend(self, direction: Tensor) -> None:
        """Move the weights as `local.optimizer` would if `direction` were the gradient."""
        if self._adamw:
            self._adamw.step([direction])
            return
        if self._momentum:
            direction = self._velocity.mul_(self._momentum).add_(direction)
        self.weights.add_(direction, alpha=-self.rate)

    def take(self, rule: Callable[["Step"], None], gradient: FlatGradient) -> Tensor:
        """Run `rule` on a new batch, and return the first loss that it met."""
        self._gradient, self.number = gradient, self.number + 1
        self._losses: list[Tensor] = []
        rule(self)
        if self._frozen:
            parts = self.split(self.weights)
            torch._foreach_copy_([parts[n] for n in self._frozen], [*self._frozen.values()])
        if not self._losses:
            self.gradient()
        return self._losses[0]

    def load(self, vector: Tensor) -> None:
        torch._foreach_copy_(self._parameters, self.split(vector))


class EpochMeans:
    """Plain steps that keep the mean of the weights over each stretch of `length` steps."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._sums: list[Tensor] = []
        self._counts: list[int] = []

    def __call__(self, step: Step) -> None:
        step.descend(step.gradient())
        if (step.number - 1) % self._length == 0:
            self._sums.append(torch.zeros_like(step.weights, dtype=torch.float64))
            self._counts.append(0)
        self._sums[-1] += step.weights
        self._counts[-1] += 1

    def means(self) -> np.ndarray:
        sums: np.ndarray = torch.stack(self._sums).cpu().numpy()
        return sums / np.array(self._counts)[:, None]


def _flat(gradients: Sequence[Tensor]) -> Tensor:
    return torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients])
