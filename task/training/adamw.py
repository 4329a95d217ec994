"""The local optimiser for `local.optimizer=adamw`. It takes the plain dense path."""

from collections.abc import Sequence

import torch
from torch import Tensor


class AdamW:
    """The correction joins the gradient. Weight decay stays apart from it, as AdamW defines."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        rate: float,
        decay: float,
        pull: float = 0.0,
        constants: Sequence[Tensor] = (),
    ) -> None:
        self._weights, self._pull, self._constants = weights, pull, constants
        self._optimiser = torch.optim.AdamW(weights, rate, weight_decay=decay)

    def step(self, gradients: Sequence[Tensor]) -> None:
        for n, (weight, gradient) in enumerate(zip(self._weights, gradients, strict=True)):
            weight.grad = gradient.to_dense()
            if self._constants:
                weight.grad = weight.grad + self._pull * weight + self._constants[n]
        self._optimiser.step()
        self._optimiser.zero_grad()
