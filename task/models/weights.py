"""A model's weights as flat vectors, with trainable weights and buffers told apart."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Weights(NamedTuple):
    """All of a model that training can change. Frozen parameters follow from the seed."""

    trainable: np.ndarray
    """float32; tied weights appear once."""
    buffers: np.ndarray
    """float32, such as BatchNorm's running statistics."""
    counters: np.ndarray
    """int64, such as BatchNorm's batch count."""

    def sections(self, prefix: str = "") -> dict[str, np.ndarray]:
        return {prefix + name: vector for name, vector in self._asdict().items() if vector.size}

    @classmethod
    def from_sections(cls, sections: Mapping[str, np.ndarray], prefix: str = "") -> "Weights":
        return cls(
            sections[prefix + "trainable"],
            sections.get(prefix + "buffers", np.empty(0, np.float32)),
            sections.get(prefix + "counters", np.empty(0, np.int64)),
        )

    def floats(self) -> np.ndarray:
        """Return the trainable weights and then the float buffers, for mixing whole models."""
        return np.concatenate([self.trainable, self.buffers])

    def with_floats(self, floats: np.ndarray) -> "Weights":
        trainable, buffers = np.split(np.asarray(floats, np.float32), [len(self.trainable)])
        return Weights(trainable, buffers, self.counters)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for vector in self:
            digest.update(vector.tobytes())
        return digest.hexdigest()


class Layout:
    """Which named tensor of a model lies where in the flat vectors."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}
        stored = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in stored]
        self.shapes = [tuple(weight.shape) for weight in self.trainable.values()]
        layers = [name.rpartition(".")[0] for name in self.trainable]
        self.body = sum(map(math.prod, self.shapes[: layers.index(layers[-1])]))
        """How many trainable weights lie before the head, the last layer that the model lists."""

    def read(self) -> Weights:
        trainable, buffers, counters = self._tensors()
        return Weights(
            _join(trainable, torch.float32),
            _join(buffers, torch.float32),
            _join(counters, torch.int64),
        )

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        for tensors, vector in zip(self._tensors(), weights, strict=True):
            for tensor, values in zip(tensors, _cut(vector, tensors), strict=True):
                tensor.copy_(values)

    def split(self, vector: np.ndarray) -> list[Tensor]:
        """Return a vector as one tensor per trainable weight, on the model's device."""
        like = list(self.trainable.values())
        return [part.to(like[0].device) for part in _cut(vector, like)]

    def _tensors(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        # Looked up each time, since a module may replace a buffer instead of updating it.
        buffers = [self._model.get_buffer(name) for name in self._buffer_names]
        return (
            list(self.trainable.values()),
            [buffer for buffer in buffers if buffer.is_floating_point()],
            [buffer for buffer in buffers if not buffer.is_floating_point()],
        )


def _join(tensors: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    parts = [tensor.detach().reshape(-1).to(dtype) for tensor in tensors]
    return torch.cat(parts or [torch.empty(0, dtype=dtype)]).cpu().numpy()


def _cut(vector: np.ndarray, like: Sequence[Tensor]) -> list[Tensor]:
    # torch cannot share read-only memory, which is what a message's bytes are.
    return split_like(torch.from_numpy(np.require(vector, requirements="W")), like)


def split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split_with_sizes([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]
