"""The linear model's and the MLP's gradients by hand, since autograd costs more than they do."""

import torch
from torch import Tensor, nn

from task.training.passes import LossAndGradient


def dense_gradients(
    weights: list[Tensor], inputs: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor]]:
    """Return the loss and its gradients for either model, given its detached `weights`."""
    return through_layers(weights, inputs.flatten(1).float(), loss_function)[:2]


def through_layers(
    weights: list[Tensor], inputs: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return the loss of linear layers with ReLU between them, its gradients in their `weights`,
    and its gradient in the first layer's outputs."""
    outputs = nn.functional.linear(inputs, *weights[:2])
    if len(weights) <= 2:
        (loss, slope), later = loss_function(outputs), list[Tensor]()
    else:
        loss, later, slope = through_layers(weights[2:], outputs.relu_(), loss_function)
        slope = (slope @ weights[2]).mul_(torch.sign(outputs))
    return loss, [slope.T @ inputs, slope.sum(0), *later][: len(weights)], slope
