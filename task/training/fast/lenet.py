"""LeNet's passes, by hand for the CPU, where PyTorch is slow with so few channels.

Images are laid out as (row, channel, column, example). A convolution and its pooling read one
patch of 6 by 6 pixels, so one matrix product gives the four values that each pool chooses from.
Only the patches' columns are copied out, into *strips*. Six rows of strips are then the matrix of
a row of patches, a *band*, which is a view and fits in the processor's cache.
"""

import torch
from torch import Tensor, nn

from task.training.fast.dense_gradients import through_layers
from task.training.passes import LossAndGradient

KERNEL, POOL = 5, 2
PATCH = KERNEL + POOL - 1
CACHED_EXAMPLES = 64


def lenet_outputs(weights: list[Tensor], images: Tensor) -> Tensor:
    parts = images.split(CACHED_EXAMPLES)
    values = torch.cat([_blocks(weights, part)[1].features() for part in parts])
    for n in range(4, len(weights), 2):
        values = nn.functional.linear(values.relu_(), *weights[n : n + 2])
    return values


def lenet_gradients(
    weights: list[Tensor], images: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor]]:
    first, second = _blocks(weights, images)
    loss, gradients, slope = through_layers(weights[4:], second.features(), loss_function)
    slope = (weights[4].T @ slope.T).view_as(second.outputs.transpose(0, 1))
    late = second.backward(slope.transpose(0, 1))
    return loss, [*first.backward(second.input_gradient()), *late, *gradients]


def _blocks(weights: list[Tensor], images: Tensor) -> tuple["_Block", "_Block"]:
    first = _Block(images.permute(2, 1, 3, 0).contiguous(), *weights[:2])
    return first, _Block(first.outputs, *weights[2:4])


class _Block:
    """A convolution, max pooling and ReLU."""

    def __init__(self, images: Tensor, weight: Tensor, bias: Tensor) -> None:
        self._images, self._strips = images, _strips(images).contiguous()
        self._filters = weight.new_zeros(POOL, POOL, len(weight), PATCH, weight.shape[1], PATCH)
        _kernels(self._filters).copy_(weight)
        self._bands = bands = _bands(self._strips)
        values = torch.bmm(self._filters.flatten(0, 2).flatten(1).expand(len(bands), -1, -1), bands)
        self._values = values.view(len(bands), POOL * POOL, len(weight), *self._strips.shape[3:])
        self._largest = self._values.amax(1)
        self.outputs = self._largest.add(bias.view(-1, 1, 1)).relu_()

    def features(self) -> Tensor:
        """Return the outputs as the model flattens them."""
        return self.outputs.transpose(0, 1).flatten(0, 2).T

    def backward(self, slope: Tensor) -> list[Tensor]:
        """Return the gradients in the weight and the bias, given that in the outputs."""
        slope = torch.ops.aten.threshold_backward(slope, self.outputs, 0)
        chosen = self._values.eq_(self._largest[:, None])
        shared = slope / chosen.sum(1)  # equal values share their pool's gradient
        self._slope = chosen.mul_(shared[:, None]).flatten(1, 2).flatten(2)
        filters = torch.bmm(self._slope, self._bands.mT).sum(0).view_as(self._filters)
        (first, second), (third, fourth) = _kernels(filters)
        return [first + second + third + fourth, slope.sum((0, 2, 3))]

    def input_gradient(self) -> Tensor:
        strips, total = torch.zeros_like(self._strips), torch.zeros_like(self._images)
        filters = self._filters.view(self._slope.shape[1], -1).T
        for band, slope in zip(_bands(strips), self._slope, strict=True):  # bands overlap
            band.addmm_(filters, slope)
        # So do strips, but no two share a pixel from the same pair of their columns.
        for part, summed in zip(strips.split(POOL, 2), _strips(total).split(POOL, 2), strict=True):
            summed.add_(part)
        return total


def _strips(images: Tensor) -> Tensor:
    """View as (row, channel, column in patch, patch's column, example)."""
    return images.unfold(2, PATCH, POOL).permute(0, 1, 4, 2, 3)


def _bands(strips: Tensor) -> Tensor:
    """View as (patch's row, pixel in patch, patch's column and example)."""
    lines = strips.shape[1] * PATCH
    return strips.flatten(0, 2).flatten(1).unfold(0, PATCH * lines, POOL * lines).mT


def _kernels(filters: Tensor) -> Tensor:
    """View the part of each filter that holds the kernel, shifted to its place in the pool."""
    down, right, output, row, channel, column = filters.stride()
    return filters.as_strided(
        (POOL, POOL, filters.shape[2], filters.shape[4], KERNEL, KERNEL),
        (down + row, right + column, output, channel, row, column),
    )
