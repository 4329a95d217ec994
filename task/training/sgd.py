"""The local optimiser: SGD with an algorithm's correction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from task.training.stepping import Step


@dataclass(frozen=True)
class Correction:
    """What an algorithm adds to every local gradient: `pull * (weights - anchor) + offset`."""

    pull: float = 0.0
    anchor: np.ndarray | None = None
    """None is the weights that training starts from."""
    offset: np.ndarray | None = None
    step: Callable[[Step], None] | None = None
    """For what those cannot say: a function that takes each step itself, in their place."""

    def __post_init__(self) -> None:
        if self.step and (self.pull or self.offset is not None):
            raise ValueError("a Correction with a step of its own has no pull or offset")

    def constant(self, start: np.ndarray) -> np.ndarray | None:
        """Return the part that does not depend on the weights."""
        if not self.pull:
            return self.offset
        anchor = start if self.anchor is None else self.anchor
        constant: np.ndarray = np.float32(-self.pull) * anchor
        if self.offset is not None:
            constant += self.offset
        return constant


@dataclass(frozen=True)
class Rule:
    """v <- momentum * v + g + shrink * y + constant;  y <- y - rate * v.

    Weight decay, a pull and an offset all reduce to `shrink` and `constant`.
    """

    rate: float
    momentum: float
    shrink: float
    in_place: bool = False
    """Whether gradients may be overwritten. Autograd's may not: they can share memory."""

    def apply(
        self,
        weights: list[Tensor],
        gradients: Sequence[Tensor],
        velocities: list[Tensor],
        constants: list[Tensor],
    ) -> None:
        direction, in_place = list(gradients), self.in_place
        for terms, factor in ((weights, self.shrink), (constants, 1.0)):
            if not (terms and factor):
                continue
            if in_place:
                torch._foreach_add_(direction, terms, alpha=factor)
            else:
                direction, in_place = list(torch._foreach_add(direction, terms, alpha=factor)), True
        if velocities:
            torch._foreach_mul_(velocities, self.momentum)
            torch._foreach_add_(velocities, direction)
            direction = velocities
        torch._foreach_add_(weights, direction, alpha=-self.rate)

    def idle_powers(self, steps: int) -> np.ndarray:
        """Return, for k = 0..steps, the map of (y, v, constant) over k steps with no gradient."""
        velocity = np.array([self.shrink, self.momentum, 1.0])
        one_step = np.array([[1, 0, 0] - self.rate * velocity, velocity, [0, 0, 1]])
        powers = [np.eye(3)]
        with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
            for _ in range(steps):
                powers.append(one_step @ powers[-1])
        return np.array(powers)

    def reach(self, steps: int) -> float:
        """Return how far `steps` steps move the weights along a constant unit gradient."""
        beta = self.momentum
        return self.rate * (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)


class Sgd:
    """One round's optimiser."""

    def __init__(self, weights: list[Tensor], constants: list[Tensor], rule: Rule) -> None:
        self._weights, self._constants, self._rule = weights, constants, rule
        self._velocities = [torch.zeros_like(weight) for weight in weights] if rule.momentum else []

    def step(self, gradients: Sequence[Tensor]) -> None:
        if self._weights:
            dense = [g.to_dense() if g.is_sparse else g for g in gradients]
            self._rule.apply(self._weights, dense, self._velocities, self._constants)
