"""A head that is one linear layer, whose weights can be solved for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from task.models.groups import Group
from task.models.weights import Layout, Weights
from task.objectives.base import Objective

MISMATCH = 0.05
"""Of the outputs' norm. Half precision stays well within it."""


@dataclass(frozen=True)
class LinearHead:
    layout: Layout
    layer: nn.Linear
    setting: str
    """What needs it, for messages."""

    @classmethod
    def of(cls, layout: Layout, setting: str) -> Self:
        model, name = layout.model, layout.head
        layer, head = model.get_submodule(name), f"the head ({name or 'the whole model'})"
        own = {id(weight) for weight in layer.parameters() if weight.requires_grad}
        uses = sum(
            id(weight) in own for _, weight in model.named_parameters(remove_duplicate=False)
        )
        if not isinstance(layer, nn.Linear) or any(layer.children()):
            fault = f"{head} is a {type(layer).__name__}; name its last layer with model.head"
        elif not all(weight.requires_grad for weight in layer.parameters()):
            fault = f"the weights of {head} do not require gradients, so they are never sent"
        elif uses > len(own):
            fault = f"{head} shares its weights with another layer"
        else:
            return cls(layout, layer, setting)
        raise BadInputError(f"{setting} needs a head that is an nn.Linear of its own, and {fault}")

    @property
    def width(self) -> int:
        return self.layer.in_features

    @property
    def names(self) -> frozenset[str]:
        return Group.named(self.layout, "head").names

    @property
    def has_bias(self) -> bool:
        return self.layer.bias is not None

    def check(self, objective: Objective, outputs: Tensor, features: Tensor, at: Weights) -> None:
        """Refuse a model that does more to its head's result than take its log-softmax."""
        rows = torch.from_numpy(self.read(at)).to(features.device)
        direct = objective.shaped(features @ rows[:-1] + rows[-1])
        forms = [direct, *([direct.log_softmax(-1)] if objective.offers("probabilities") else [])]
        if direct.shape != outputs.shape or all(
            (outputs - form).norm() > MISMATCH * form.norm() for form in forms
        ):
            raise BadInputError(
                f"{self.setting} needs a model that returns what its head ({self.layout.head}) "
                "makes, and this one changes or pools that afterwards"
            )

    def read(self, weights: Weights) -> np.ndarray:
        """Return a row for each feature and a last one for the bias, with a column an output."""
        matrix = self._group("weight").take(weights.trainable).reshape(-1, self.width).T
        bias = self._group("bias").take(weights.trainable)
        return np.vstack([matrix, bias if self.has_bias else np.zeros_like(matrix[0])])

    def written(self, weights: Weights, rows: np.ndarray) -> Weights:
        if rows.shape[1] == self.layer.out_features + 1:  # `shaped` puts a zero before its output
            rows = rows[:, 1:] - rows[:, :1]
        rows = rows.astype(np.float32)
        trainable = self._group("weight").put(weights.trainable, rows[:-1].T.ravel())
        return weights._replace(trainable=self._group("bias").put(trainable, rows[-1]))

    def _group(self, tensor: str) -> Group:
        return Group(self.layout, [f"{self.layout.head}.{tensor}".lstrip(".")])
