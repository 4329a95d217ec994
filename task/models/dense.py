"""The linear model and the MLP. At their size autograd costs more than the arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

LossAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch's outputs to its loss, and that loss's gradient in the outputs."""


class FlatLinear(nn.Linear):
    """A linear layer that also takes images."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1).to(self.weight.dtype))


class Mlp(nn.Sequential):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(FlatLinear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def is_dense(model: nn.Module) -> bool:
    return type(model) in (FlatLinear, Mlp)


def has_hooks(model: nn.Module) -> bool:
    """Asked for every client, so it spares the names that `modules()` would make up."""
    return bool(
        (model._forward_hooks or model._forward_pre_hooks)
        or (model._backward_hooks or model._backward_pre_hooks)
        or any(p is not None and p._backward_hooks for p in model._parameters.values())
        or any(child is not None and has_hooks(child) for child in model._modules.values())
    )


def manual_gradients(
    weights: list[Tensor], inputs: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor]]:
    """Return the loss and its gradients for either model, given its detached `weights`."""
    return dense_gradients(weights, inputs.flatten(1).float(), loss_function)[:2]


def dense_gradients(
    weights: list[Tensor], inputs: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return the loss of linear layers with ReLU between them, its gradients in their `weights`,
    and its gradient in the first layer's outputs."""
    outputs = nn.functional.linear(inputs, *weights[:2])
    if len(weights) <= 2:
        (loss, slope), later = loss_function(outputs), list[Tensor]()
    else:
        loss, later, slope = dense_gradients(weights[2:], outputs.relu_(), loss_function)
        slope = (slope @ weights[2]).mul_(torch.sign(outputs))
    return loss, [slope.T @ inputs, slope.sum(0), *later][: len(weights)], slope
