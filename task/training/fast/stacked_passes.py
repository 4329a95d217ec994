"""Passes through many copies of a model at once. Weights and inputs have the copy first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from task.models.dense import FlatLinear, Mlp, is_dense
from task.models.vision import ChannelsLast, PlainLeNet


class Outer(NamedTuple):
    """A linear layer's gradient as its two factors, which a step can apply without forming it."""

    slope: Tensor
    inputs: Tensor


def materialised(gradient: Tensor | Outer) -> Tensor:
    return gradient.slope.mT @ gradient.inputs if isinstance(gradient, Outer) else gradient


Backward = Callable[[Tensor], Sequence[Tensor | Outer]]
"""From the gradient in the outputs to those in the weights."""

_ROW_BY_ROW = (
    *(FlatLinear, Mlp, ChannelsLast, PlainLeNet, nn.Sequential, nn.Identity, nn.Flatten),
    *(nn.ReLU, nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.GroupNorm),
)


def can_stack(model: nn.Module) -> bool:
    """These layers draw nothing, keep no statistics, and let no row affect another."""
    return (
        type(model) in _ROW_BY_ROW
        and all(p is None or p.requires_grad for p in model._parameters.values())
        and all(child is None or can_stack(child) for child in model._modules.values())
    )


def stacked_pass(
    model: nn.Module, weights: list[Tensor], inputs: Tensor
) -> tuple[Tensor, Backward]:
    if is_dense(model):
        return _dense(weights, inputs.flatten(2).float())
    leaves = [weight.detach().requires_grad_() for weight in weights]
    named = dict(zip((name for name, _ in model.named_parameters()), leaves, strict=True))
    if isinstance(model, ChannelsLast):  # a layout that vmap does not have
        model = nn.Sequential(*model)
    outputs = torch.func.vmap(lambda own, x: torch.func.functional_call(model, own, x))(
        named, inputs
    )
    return outputs.detach(), lambda slope: torch.autograd.grad(outputs, leaves, slope)


def _dense(weights: list[Tensor], inputs: Tensor) -> tuple[Tensor, Backward]:
    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = rows.bmm(weight.mT)
        return product if bias is None else product.add_(bias[:, None])

    if len(weights) <= 2:
        return linear(inputs, *weights), lambda slope: [Outer(slope, inputs), slope.sum(1)]
    hidden = linear(inputs, *weights[:2]).relu_()

    def backward(slope: Tensor) -> list[Tensor | Outer]:
        inner = slope.bmm(weights[2]).mul_(torch.sign(hidden))
        return [Outer(inner, inputs), inner.sum(1), Outer(slope, hidden), slope.sum(1)]

    return linear(hidden, *weights[2:]), backward
