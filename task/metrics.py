"""Sums of clients' updates, and measures of how far they drift apart."""

import math
from collections.abc import Sequence

import numpy as np

# Elements at a time: the float64 copies then stay in the processor's cache.
BLOCK = 2**15


def weighted_sum(vectors: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Add in float64 and in the order given, so the bits never depend on who replied first."""
    total = np.zeros(len(vectors[0]))
    for start in range(0, len(total), BLOCK):
        block = total[start : start + BLOCK]
        for vector, weight in zip(vectors, weights, strict=True):
            block += np.multiply(vector[start : start + BLOCK], weight, dtype=np.float64)
    return total


def drift(updates: Sequence[np.ndarray], shares: Sequence[float]) -> dict[str, float]:
    """Return the updates' RMS distance from their weighted mean, and their mean pairwise cosine."""
    squares = [_square(update) for update in updates]
    mean_square = sum(share * square for share, square in zip(shares, squares, strict=True))
    spread = math.sqrt(max(0.0, mean_square - _square(weighted_sum(updates, shares))))
    moved = sum(square > 0 for square in squares)
    if moved < 2:
        return {"drift_spread": spread}
    # The square of a sum of unit vectors is their count plus every pair's cosine.
    units = weighted_sum(updates, [square**-0.5 if square else 0.0 for square in squares])
    return {"drift_spread": spread, "drift_cosine": (_square(units) - moved) / (moved**2 - moved)}


def _square(vector: np.ndarray) -> float:
    # einsum, unlike BLAS, stays on one thread.
    return float(np.einsum("i,i", vector, vector, dtype=np.float64))
