"""LeNet's gradients, by hand for the CPU, where PyTorch is slow with so few channels.

Images are laid out as (channel, row, column, example). A convolution and its pooling read one
patch of 6 by 6 pixels, so one matrix product gives the four values that each pool chooses from.
"""

import itertools

import torch
from torch import Tensor

from task.models.products import product
from task.training.fast.dense_gradients import through_layers
from task.training.passes import LossAndGradient

KERNEL, POOL = 5, 2
PATCH = KERNEL + POOL - 1


def lenet_gradients(
    weights: list[Tensor], images: Tensor, loss_function: LossAndGradient
) -> tuple[Tensor, list[Tensor]]:
    first = _Block(images.permute(1, 2, 3, 0).contiguous(), *weights[:2])
    second = _Block(first.outputs, *weights[2:4])
    features = second.outputs.flatten(0, 2).T
    loss, gradients, slope = through_layers(weights[4:], features, loss_function)
    late = second.backward((weights[4].T @ slope.T).view_as(second.outputs))
    return loss, [*first.backward(second.input_gradient()), *late, *gradients]


class _Block:
    """A convolution, max pooling and ReLU."""

    def __init__(self, images: Tensor, weight: Tensor, bias: Tensor) -> None:
        self._images = images
        self._filters = weight.new_zeros(POOL, POOL, *weight.shape[:2], PATCH, PATCH)
        _kernels(self._filters).copy_(weight)
        patches = _patches(images)
        self._columns = patches.contiguous().flatten(0, 2).flatten(1)
        values = product(self._filters.view(-1, len(self._columns)), self._columns)
        values = values.view(POOL * POOL, len(weight), *patches.shape[3:])
        largest = values.amax(0)
        self._chosen = values.eq_(largest)
        self.outputs = largest.add_(bias.view(-1, 1, 1, 1)).relu_()

    def backward(self, slope: Tensor) -> list[Tensor]:
        """Return the gradients in the weight and the bias, given that in the outputs."""
        slope = torch.ops.aten.threshold_backward(slope, self.outputs, 0)
        shared = slope / self._chosen.sum(0)  # equal values share their pool's gradient
        self._slope = self._chosen.mul_(shared).flatten(0, 1).flatten(1)
        # With MKL, a third faster than the transposed product, which would need no copy.
        filters = product(self._columns, self._slope.T).T.contiguous().view_as(self._filters)
        return [_kernels(filters).sum((0, 1)), slope.sum((1, 2, 3))]

    def input_gradient(self) -> Tensor:
        total = torch.zeros_like(self._images)
        patches = _patches(total)
        parts = product(self._filters.view(len(self._slope), -1).T, self._slope).view(patches.shape)
        # Patches overlap, but no two share a pixel from the same corner of 2 by 2.
        corners = [slice(start, start + POOL) for start in range(0, PATCH, POOL)]
        for rows, columns in itertools.product(corners, corners):
            patches[:, rows, columns].add_(parts[:, rows, columns])
        return total


def _patches(images: Tensor) -> Tensor:
    """View as (channel, row in patch, column in patch, patch's row, patch's column, example)."""
    return images.unfold(1, PATCH, POOL).unfold(2, PATCH, POOL).permute(0, 4, 5, 1, 2, 3)


def _kernels(filters: Tensor) -> Tensor:
    """View the part of each filter that holds the kernel, shifted to its place in the pool."""
    down, right, *others = filters.stride()
    return filters.as_strided(
        (*filters.shape[:4], KERNEL, KERNEL), (down + PATCH, right + 1, *others)
    )
