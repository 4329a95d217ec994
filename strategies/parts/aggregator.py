"""The base of every aggregation rule, and sums over a cohort that never stack its vectors whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from conf import schema
from task.vectors import weighted_sum

BLOCK_VALUES = 2**20

Vectors = Sequence[np.ndarray]


class Aggregator(ABC):
    """Turns a cohort's vectors into one. It keeps nothing between rounds."""

    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """The keys below `aggregator.`, with their types and ranges."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.notes: dict[str, np.ndarray] = {}
        """Figures to log after `combine`, each with a value for every vector."""

    @property
    def fewest(self) -> int:
        """The replies that a round needs."""
        return 1

    @abstractmethod
    def combine(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        """`vectors` are in client order, and `shares` of the examples sum to 1."""

    def combine_buffers(self, buffers: Vectors, shares: np.ndarray) -> np.ndarray:
        """Called after `combine` on the updates. Must not extrapolate: these hold variances."""
        return weighted_sum(buffers, shares)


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
