"""A round's random subspace: P has orthonormal rows, and is never built for the whole model.

A tensor with two or more axes is seen as (rows, columns), and P acts on its columns. Tensors with
one axis are kept whole.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from conf import schema
from conf.errors import BadInputError
from strategies.parts.codecs import kept_count
from task.seeds import stream
from task.training.stepping import Step

MAX_ORTHOGONAL_COLUMNS = 2048

Shape = tuple[int, ...]


class SubspaceSettings(schema.Settings):
    ratio: schema.Share
    """The share of each weight matrix's columns that a round's subspace keeps."""
    projector: Literal["coordinate", "orthogonal"]
    """`coordinate` picks columns at random. `orthogonal` takes a random rotation of them, for
    layers of up to 2,048 inputs."""
    period: schema.Count
    """The number of rounds that share one subspace."""


class Projector:
    def __init__(
        self, settings: SubspaceSettings, shapes: Sequence[Shape], seed: int, server_round: int
    ) -> None:
        self._is_dense = settings.projector == "orthogonal"
        self._tables = [
            (s[0], math.prod(s[1:])) if len(s) > 1 else (math.prod(s), 1) for s in shapes
        ]
        self._length, draw = sum(map(math.prod, shapes)), (server_round - 1) // settings.period
        if not self._is_dense:
            self._kept = _coordinates(tuple(self._tables), settings.ratio, seed, draw)
            self.size = len(self._kept)
            return
        self._bases = []
        for layer, (_, columns) in enumerate(self._tables):
            random = stream(seed, "subspace", draw, layer)
            rank = kept_count(settings.ratio, columns)
            if columns > MAX_ORTHOGONAL_COLUMNS:
                raise BadInputError(
                    f"strategy.projector=orthogonal is for layers of up to "
                    f"{MAX_ORTHOGONAL_COLUMNS} inputs, not {columns}; use coordinate"
                )
            q, r = np.linalg.qr(random.normal(size=(columns, rank)))
            self._bases.append(q * np.sign(r.diagonal()))
        self._reduced = [
            (t[0], b.shape[-1]) for t, b in zip(self._tables, self._bases, strict=True)
        ]
        self.size = sum(map(math.prod, self._reduced))

    def down(self, vector: np.ndarray) -> np.ndarray:
        """Return P v."""
        if not self._is_dense:
            return vector[self._kept].astype(np.float32, copy=False)
        pairs = zip(_cut(vector, self._tables), self._bases, strict=True)
        return np.concatenate([(table @ basis).ravel() for table, basis in pairs], dtype=np.float32)

    def up(self, reduced: np.ndarray) -> np.ndarray:
        """Return Pᵀ u."""
        vector = np.zeros(self._length, np.float32)
        if not self._is_dense:
            vector[self._kept] = reduced
            return vector
        tables, parts = _cut(vector, self._tables), _cut(reduced, self._reduced)
        for table, part, basis in zip(tables, parts, self._bases, strict=True):
            table[:] = part @ basis.T
        return vector

    def descend(self, offset: np.ndarray, step: Step) -> None:
        """Take a step along Pᵀ (P g + offset)."""
        if step.number == 1:
            self._offset = step.tensor(self.up(offset))
            self._mask = step.tensor(self.up(np.ones_like(offset)))
        gradient = step.gradient()
        if self._is_dense:
            gradient = step.tensor(self.up(self.down(gradient.cpu().numpy())))
        else:
            gradient *= self._mask
        step.descend(gradient.add_(self._offset))


# The server and every simulated client ask for the same one or two in a round.
@functools.lru_cache(maxsize=2)
def _coordinates(
    tables: tuple[tuple[int, int], ...], ratio: float, seed: int, draw: int
) -> np.ndarray:
    """Return the places in the flat weights of the columns that are kept."""
    places, start = [], 0
    for layer, (rows, columns) in enumerate(tables):
        kept = np.arange(1)
        if columns > 1:
            random = stream(seed, "subspace", draw, layer)
            kept = np.sort(random.choice(columns, kept_count(ratio, columns), replace=False))
        places.append((start + columns * np.arange(rows)[:, None] + kept).ravel())
        start += rows * columns
    return np.concatenate(places)


def _cut(vector: np.ndarray, tables: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    starts = itertools.accumulate(map(math.prod, tables), initial=0)
    return [vector[n : n + math.prod(t)].reshape(t) for n, t in zip(starts, tables, strict=False)]
