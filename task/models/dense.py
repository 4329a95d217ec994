"""The linear model and the MLP. At their size autograd costs more than the arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Judge = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch's outputs to its loss, and that loss's gradient in the outputs."""


class FlatLinear(nn.Linear):
    """A linear layer that also takes images."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1).to(self.weight.dtype))


class Mlp(nn.Sequential):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(FlatLinear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def has_written_gradients(model: nn.Module) -> bool:
    """Not with PyTorch hooks on the model, which the written passes would never call."""
    return type(model) in (FlatLinear, Mlp) and not has_hooks(model)


def has_hooks(model: nn.Module) -> bool:
    return any(p._backward_hooks for p in model.parameters()) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in model.modules()
    )


def written_gradients(
    weights: list[Tensor], inputs: Tensor, judge: Judge
) -> tuple[Tensor, list[Tensor]]:
    """Return the loss and its gradients for either model, given its detached `weights`."""
    inputs = inputs.flatten(1).float()
    if len(weights) <= 2:
        loss, slope = judge(nn.functional.linear(inputs, *weights))
        return loss, [slope.T @ inputs, slope.sum(0)][: len(weights)]
    hidden = nn.functional.linear(inputs, *weights[:2]).relu_()
    loss, slope = judge(nn.functional.linear(hidden, *weights[2:]))
    inner = (slope @ weights[2]).mul_(torch.sign(hidden))
    return loss, [inner.T @ inputs, inner.sum(0), slope.T @ hidden, slope.sum(0)]
