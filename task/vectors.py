"""Sums and products of flat vectors, in float64."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import numpy as np
import torch

# Elements at a time: the float64 copies then stay in the processor's cache.
BLOCK = 2**15
LONG = 2**18
"""From this length on, a vector reaches a GPU and is added there sooner than a CPU adds it."""

_CPU = torch.device("cpu")
_device = ContextVar("device", default=_CPU)


@contextlib.contextmanager
def adding_on(device: torch.device | None) -> Iterator[None]:
    token = _device.set(device or _CPU)
    try:
        yield
    finally:
        _device.reset(token)


def device_for(vector: np.ndarray) -> torch.device:
    return _device.get() if len(vector) >= LONG else _CPU


def weighted_sum(vectors: Iterable[np.ndarray], weights: Iterable[float]) -> np.ndarray:
    """Add in float64 and in the order given, so the bits never depend on who replied first."""
    total = on_gpu = None
    for vector, weight in zip(vectors, weights, strict=True):
        if (device := device_for(vector)) != _CPU:
            # Two kernels round as NumPy does, where one would fuse the product with the sum.
            term = torch.tensor(vector, device=device).double().mul_(float(weight))
            on_gpu = term.add_(0.0 if on_gpu is None else on_gpu)
            continue
        total = np.zeros(len(vector)) if total is None else total
        for start in range(0, len(total), BLOCK):
            part = slice(start, start + BLOCK)
            total[part] += np.multiply(vector[part], weight, dtype=np.float64)
    if on_gpu is not None:
        return on_gpu.cpu().numpy()
    assert total is not None
    return total


def square(vector: np.ndarray) -> float:
    return dot(vector, vector)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    # einsum, unlike BLAS, stays on one thread.
    return float(np.einsum("i,i", first, second, dtype=np.float64))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis. SciPy's would cost every client process its import."""
    weights: np.ndarray = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
