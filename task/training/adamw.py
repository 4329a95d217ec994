"""The local optimiser for `local.optimizer=adamw`. It takes the plain dense path."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from task.models.weights import Layout


class AdamW:
    """The correction joins the gradient. Weight decay stays apart from it, as AdamW defines."""

    def __init__(
        self, layout: Layout, rate: float, decay: float, pull: float, constant: np.ndarray | None
    ) -> None:
        self._parameters = list(layout.trainable.values())
        self._optimiser = torch.optim.AdamW(self._parameters, rate, weight_decay=decay)
        self._pull = pull
        self._constants = [] if constant is None else layout.split(constant)

    def step(self, gradients: Sequence[Tensor]) -> None:
        for n, (parameter, gradient) in enumerate(zip(self._parameters, gradients, strict=True)):
            parameter.grad = gradient.to_dense()
            if self._constants:
                parameter.grad = parameter.grad + self._pull * parameter.data + self._constants[n]
        self._optimiser.step()
        self._optimiser.zero_grad()
