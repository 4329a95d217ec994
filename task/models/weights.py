"""A model's weights as flat vectors, with trainable weights and buffers told apart."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Weights(NamedTuple):
    """All of a model that training can change. The rest follows from the seed."""

    trainable: np.ndarray
    """float32. Tied weights appear once, and a complex one as two numbers."""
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


@dataclass(frozen=True)
class ModelStructure:
    """What a model's list of tensors does not show."""

    head: str | None = None
    """The module that makes the output. None is the last one listed with trainable weights."""
    constants: frozenset[str] = frozenset()
    """Buffers that training never changes. They are no part of `Weights`."""


class Layout:
    """Which named tensor of a model lies where in the flat vectors."""

    def __init__(self, model: nn.Module, structure: ModelStructure | None = None) -> None:
        self.model, self.structure = model, structure or ModelStructure()
        self.trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}
        stored, constants = model.state_dict().keys(), self.structure.constants
        buffers = {n: b for n, b in model.named_buffers() if n in stored and n not in constants}
        self.names = {
            "trainable": list(self.trainable),
            "buffers": [name for name, buffer in buffers.items() if _is_float(buffer)],
            "counters": [name for name, buffer in buffers.items() if not _is_float(buffer)],
        }
        """The tensors in each field of `Weights`."""
        self._owners = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in buffers
        }
        self._constants = {name: model.get_buffer(name).clone() for name in constants}
        self._reported: set[str] = set()
        self.shapes = [tuple(tensor.shape) for tensor in self.tensors()]
        layers = [name.rpartition(".")[0] for name in self.trainable]
        self.head = layers[-1] if self.structure.head is None else self.structure.head

    def tensors(self, field: str = "trainable") -> list[Tensor]:
        """Return a field's tensors, as real numbers that share the model's memory."""
        if field == "trainable":
            return [as_real(parameter.data) for parameter in self.trainable.values()]
        # Looked up each time, since a module may replace a buffer instead of updating it.
        return [as_real(getattr(*self._owners[name])) for name in self.names[field]]

    def read(self) -> Weights:
        return Weights(
            _join(self.tensors(), torch.float32),
            _join(self.tensors("buffers"), torch.float32),
            _join(self.tensors("counters"), torch.int64),
        )

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        for field, vector in zip(Weights._fields, weights, strict=True):
            tensors = self.tensors(field)
            if parts := _cut(vector, tensors):
                torch._foreach_copy_(tensors, parts)

    @torch.no_grad()
    def copy_from(self, other: "Layout") -> None:
        """Take the weights of a copy of the model, without leaving the device."""
        for field in Weights._fields:
            if tensors := self.tensors(field):
                torch._foreach_copy_(tensors, other.tensors(field))

    def split(self, vector: np.ndarray) -> list[Tensor]:
        """Return a vector as one tensor per trainable weight, on the model's device."""
        return _cut(vector, self.tensors())

    def restore_constants(self) -> None:
        """Undo a change that would otherwise pass from one simulated client to the next."""
        for name, value in self._constants.items():
            if is_same(now := self.model.get_buffer(name), value):
                continue
            owner, _, attribute = name.rpartition(".")
            if (now.shape, now.dtype) == (value.shape, value.dtype):
                now.detach().copy_(value)  # where a CUDA graph will look for it
            else:
                setattr(self.model.get_submodule(owner), attribute, value.clone())
            if name not in self._reported:
                self._reported.add(name)
                logging.getLogger("undrift").warning(
                    "The buffer %s looked constant but has changed, and is reset in each round. "
                    "To average it instead, give its module changing_buffers = [%r]",
                    *(name, attribute),
                )


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_same(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, NaN is the same as NaN."""
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _join(tensors: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    parts = [tensor.detach().reshape(-1).to(dtype) for tensor in tensors]
    return torch.cat(parts or [torch.empty(0, dtype=dtype)]).cpu().numpy()


def _cut(vector: np.ndarray, like: Sequence[Tensor]) -> list[Tensor]:
    flat = as_tensor(vector)
    return split_like(flat.to(like[0].device) if like else flat, like)


def as_tensor(array: np.ndarray) -> Tensor:
    # torch cannot share read-only memory, which is what a message's bytes are.
    return torch.from_numpy(np.require(array, requirements="W"))


def split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split_with_sizes([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]
