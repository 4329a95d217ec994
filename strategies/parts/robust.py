"""Robust rules: median and trimmed mean (Yin et al., 2018), Krum (Blanchard et al., 2017), and
the geometric median by smoothed Weiszfeld steps (RFA; Pillutla et al., 2022)."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from conf import schema
from strategies.base.aggregator import Aggregator, Vectors
from strategies.parts.aggregator import Weighing, gram, median, trimmed_mean
from task.vectors import square, weighted_sum

SMOOTHING = 1e-5
TOLERANCE = 1e-6


class Median(Aggregator):
    def combine(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        return median(vectors)

    def combine_buffers(self, buffers: Vectors, shares: np.ndarray) -> np.ndarray:
        return self.combine(buffers, shares)


class TrimmedMean(Median):
    class Settings(schema.Settings):
        trim: Annotated[float, Field(ge=0, lt=0.5)]
        """The share of each coordinate's values that is cut from each end."""

    def trimmed(self, replies: int) -> int:
        """Return how many values are cut from each end."""
        # In floats, 0.29 * 100 is just under 29.
        return int(round(self.settings.trim * replies, 12))

    def combine(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        return trimmed_mean(vectors, self.trimmed(len(vectors)))


class Krum(Weighing):
    class Settings(schema.Settings):
        attackers: Annotated[int, Field(ge=0)]
        """How many attackers to withstand. A round needs twice that many replies, plus 3."""

    @property
    def fewest(self) -> int:
        return int(2 * self.settings.attackers + 3)

    def kept(self, count: int) -> int:
        return 1

    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        count = len(vectors)
        # Around the median, so that no common offset swamps the distances.
        products = gram(vectors, median(vectors))
        distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        np.fill_diagonal(distances, np.inf)
        scores = np.sort(distances)[:, : count - self.settings.attackers - 2].sum(1)
        weights = np.zeros(count)
        weights[np.argsort(scores, kind="stable")[: self.kept(count)]] = 1 / self.kept(count)
        self.notes = {"weight": weights}
        return weights


class MultiKrum(Krum):
    def kept(self, count: int) -> int:
        return int(count - self.settings.attackers)


class Rfa(Weighing):
    class Settings(schema.Settings):
        iterations: Annotated[int, Field(ge=1, le=10_000)]
        """The most Weiszfeld steps taken towards the geometric median."""

    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        weights, last = shares, math.inf
        for _ in range(self.settings.iterations):
            point = weighted_sum(vectors, weights)
            distances = np.sqrt([square(vector - point) for vector in vectors])
            cost = float(np.sum(shares * distances))
            if abs(last - cost) <= TOLERANCE * cost:
                break
            weights, last = shares / np.maximum(distances, SMOOTHING), cost
            weights /= weights.sum()
        self.notes = {"weight": weights}
        return weights


class GeometricMedian(Rfa):
    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        return super().weigh(vectors, np.full(len(vectors), 1 / len(vectors)))
