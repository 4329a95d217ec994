"""Sums and products of flat vectors, in float64."""

from collections.abc import Iterable

import numpy as np

# Elements at a time: the float64 copies then stay in the processor's cache.
BLOCK = 2**15


def weighted_sum(vectors: Iterable[np.ndarray], weights: Iterable[float]) -> np.ndarray:
    """Add in float64 and in the order given, so the bits never depend on who replied first."""
    total = None
    for vector, weight in zip(vectors, weights, strict=True):
        total = np.zeros(len(vector)) if total is None else total
        for start in range(0, len(total), BLOCK):
            part = slice(start, start + BLOCK)
            total[part] += np.multiply(vector[part], weight, dtype=np.float64)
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
