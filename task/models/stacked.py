"""Passes through many copies of a model at once. Weights and inputs have the copy first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from task.models.dense import FlatLinear, Mlp, is_dense
from task.models.vision import ChannelsLast, PlainLeNet

Backward = Callable[[Tensor], Sequence[Tensor]]
"""From the gradient in the outputs to those in the weights."""

_ROW_BY_ROW = (
    *(FlatLinear, Mlp, ChannelsLast, PlainLeNet, nn.Sequential, nn.Identity, nn.Flatten),
    *(nn.ReLU, nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.GroupNorm),
)


def can_stack(model: nn.Module) -> bool:
    """These layers draw nothing, keep no statistics, and let no row affect another."""
    is_trained = all(parameter.requires_grad for parameter in model.parameters())
    return is_trained and all(type(module) in _ROW_BY_ROW for module in model.modules())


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
        product = rows @ weight.mT
        return product if bias is None else product.add_(bias[:, None])

    if len(weights) <= 2:
        return linear(inputs, *weights), lambda slope: [slope.mT @ inputs, slope.sum(1)]
    hidden = linear(inputs, *weights[:2]).relu_()

    def backward(slope: Tensor) -> list[Tensor]:
        inner = (slope @ weights[2]).mul_(torch.sign(hidden))
        return [inner.mT @ inputs, inner.sum(1), slope.mT @ hidden, slope.sum(1)]

    return linear(hidden, *weights[2:]), backward
