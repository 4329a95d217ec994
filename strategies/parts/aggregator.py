"""The weighted mean, and sums over a cohort that never stack its vectors whole."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from strategies.base.aggregator import Aggregator, Vectors
from task.vectors import weighted_sum

BLOCK_VALUES = 2**20


class Weighing(Aggregator):
    """A rule whose result is a weighted mean."""

    @abstractmethod
    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        """Return weights that are not negative and sum to 1."""

    def combine(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        self._weights = self.weigh(vectors, shares)
        return weighted_sum(vectors, self._weights)

    def combine_buffers(self, buffers: Vectors, shares: np.ndarray) -> np.ndarray:
        return weighted_sum(buffers, self._weights)


class Mean(Weighing):
    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        return shares


def blocks(vectors: Vectors) -> Iterator[np.ndarray]:
    """Yield the stack of `vectors` a few columns at a time."""
    width = max(1, BLOCK_VALUES // len(vectors))
    for start in range(0, len(vectors[0]), width):
        yield np.stack([vector[start : start + width] for vector in vectors])


def trimmed_mean(vectors: Vectors, cut: int) -> np.ndarray:
    """Average each coordinate without its `cut` smallest and `cut` largest values."""
    kept = slice(cut, len(vectors) - cut)
    return np.concatenate(
        [np.sort(block.T.copy())[:, kept].mean(1, dtype=np.float64) for block in blocks(vectors)]
    )


def median(vectors: Vectors) -> np.ndarray:
    return trimmed_mean(vectors, (len(vectors) - 1) // 2)


def gram(vectors: Vectors, centre: np.ndarray | None = None) -> np.ndarray:
    """Return every pair's dot product in float64, after subtracting `centre`."""
    total = torch.zeros(len(vectors), len(vectors), dtype=torch.float64)
    for block in blocks(vectors if centre is None else [*vectors, centre]):
        rows = torch.from_numpy(block).double()
        rows = rows if centre is None else rows[:-1] - rows[-1]
        total.addmm_(rows, rows.T)  # PyTorch's product obeys `threads`, and NumPy's does not
    return total.numpy()
