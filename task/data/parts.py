"""Rows grouped by who holds them."""

from collections.abc import Iterator

import numpy as np


class Parts:
    """Each owner's row numbers, in order. A million owners cost three arrays, not a million."""

    def __init__(self, owners: np.ndarray, count: int = 0) -> None:
        """There are at least `count` owners, of whom some may have no row."""
        self.owners, self.sizes = owners, np.bincount(owners, minlength=count)
        self._rows, self._ends = np.argsort(owners, kind="stable"), self.sizes.cumsum()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, owner: int) -> np.ndarray:
        return self._rows[self._ends[owner] - self.sizes[owner] : self._ends[owner]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def counts(self, kinds: np.ndarray, width: int) -> np.ndarray:
        """Return how many rows each owner has of each of `width` kinds."""
        cells = self.owners.astype(np.int64) * width + kinds
        return np.bincount(cells, minlength=len(self) * width).reshape(len(self), width)
