"""Sums of clients' updates, and measures of how far they drift apart."""

import math
from collections.abc import Iterable

import numpy as np

# Elements at a time: the float64 copies then stay in the processor's cache.
BLOCK = 2**15


def weighted_sum(vectors: Iterable[np.ndarray], weights: Iterable[float]) -> np.ndarray:
    """Add in float64 and in the order given, so the bits never depend on who replied first."""
    total = None
    for vector, weight in zip(vectors, weights, strict=True):
        total = np.zeros(len(vector)) if total is None else total
        _add(total, vector, weight)
    assert total is not None
    return total


def drift(updates: Iterable[np.ndarray], shares: Iterable[float]) -> dict[str, float]:
    """Return the updates' RMS distance from their weighted mean, and their mean pairwise cosine."""
    mean = units = np.zeros(0)
    mean_square, moved = 0.0, 0
    for update, share in zip(updates, shares, strict=True):
        if not mean.size:
            mean, units = np.zeros((2, len(update)))
        if length := math.sqrt(square(update)):
            _add(mean, update, share)
            _add(units, update, 1 / length)
            mean_square, moved = mean_square + share * length**2, moved + 1
    spread = {"drift_spread": math.sqrt(max(0.0, mean_square - square(mean)))}
    if moved < 2:
        return spread
    # The square of a sum of unit vectors is their count plus every pair's cosine.
    return spread | {"drift_cosine": (square(units) - moved) / (moved**2 - moved)}


def _add(total: np.ndarray, vector: np.ndarray, weight: float) -> None:
    for start in range(0, len(total), BLOCK):
        part = slice(start, start + BLOCK)
        total[part] += np.multiply(vector[part], weight, dtype=np.float64)


def square(vector: np.ndarray) -> float:
    return dot(vector, vector)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    # einsum, unlike BLAS, stays on one thread.
    return float(np.einsum("i,i", first, second, dtype=np.float64))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis. SciPy's would cost every client process its import."""
    weights: np.ndarray = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
