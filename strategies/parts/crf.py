"""CRF-guided aggregation (arXiv 2606.30161): weights of sample count times reliability.

Each client has a hidden level of reliability. Its update's standing against the median sets the
unary potential, similar updates pay for taking different levels, and mean-field inference gives
the expected level. The structure is the paper's; the potentials and constants are ours.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from conf import schema
from strategies.base.aggregator import Vectors
from strategies.parts.aggregator import Weighing, gram, median
from task.seeds import stream
from task.vectors import dot, softmax, square

TINY = 1e-12
MAD_TO_SD = 1.4826
SKETCH = 256
"""Past this many clients, the sparse graph finds neighbours on a sketch of this size."""

Level = Annotated[float, Field(ge=0, le=1)]


class Crf(Weighing):
    class Settings(schema.Settings):
        labels: Annotated[list[Level], Field(min_length=2, max_length=100)]
        """The levels of reliability that a client can have, from worst to best."""
        bias: float
        """The constant in the logit of a client's score. Larger trusts every client more."""
        cosine_weight: schema.NonNegative
        """How much the score rises with the update's cosine to the median update."""
        distance_weight: schema.NonNegative
        """How much the score falls when the update is unusually far from the median update."""
        norm_weight: schema.NonNegative
        """How much the score falls when the update's norm is unusual."""
        coupling: schema.NonNegative
        """The weight of the pairwise term, which draws clients with similar updates to the same
        level."""
        iterations: Annotated[int, Field(ge=0, le=10_000)]
        """The number of mean-field updates."""
        neighbours: schema.Count | None
        """Keeps only the edges to this many of each client's most similar others, for large
        cohorts. With null every pair is linked."""

        def without_effect(self) -> dict[str, str]:
            unused = (
                ()
                if self.coupling and self.iterations
                else ("coupling", "iterations", "neighbours")
            )
            why = "unless aggregator.coupling and aggregator.iterations are above 0"
            return {f"aggregator.{key}": why for key in unused if getattr(self, key)}

    def weigh(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        norms = np.sqrt([square(vector) for vector in vectors])
        logits = self._logits(vectors, norms)
        scores = 1 / (1 + np.exp(-logits))
        graph = self._graph(vectors, norms) * np.minimum.outer(scores, scores)
        reliability = self._infer(logits, graph)
        weights = shares * reliability if reliability.max() >= TINY else shares
        self.notes = {
            "score": scores,
            "reliability": reliability,
            "weight": weights / weights.sum(),
        }
        return self.notes["weight"]

    def _logits(self, vectors: Vectors, norms: np.ndarray) -> np.ndarray:
        settings, reference = self.settings, median(vectors)
        length, typical = np.sqrt(square(reference)), np.median(norms)
        floor = max(0.1 * typical, TINY)
        products = np.array([dot(vector, reference) for vector in vectors])
        distances = np.sqrt(np.maximum(norms**2 - 2 * products + length**2, 0))
        gaps = np.abs(norms - typical)
        logits: np.ndarray = (
            settings.bias
            + settings.cosine_weight * products / np.maximum(norms * length, TINY)
            - settings.distance_weight * (distances / max(np.median(distances), floor) - 1).clip(0)
            - settings.norm_weight * (gaps / max(MAD_TO_SD * np.median(gaps), floor) - 2).clip(0)
        )
        return logits.clip(-30, 30)

    def _graph(self, vectors: Vectors, norms: np.ndarray) -> np.ndarray:
        """Return each edge's positive cosine over the larger degree, so rows sum to 1 at most."""
        count, neighbours = len(vectors), self.settings.neighbours
        is_sketched = neighbours is not None and count > SKETCH
        cosines = _cosines(gram(_sketches(vectors) if is_sketched else vectors))
        np.fill_diagonal(cosines, -np.inf)
        nearest = np.argsort(-cosines, kind="stable")[:, : min(neighbours or count, count - 1)]
        edges = np.zeros((count, count), bool)
        np.put_along_axis(edges, nearest, True, axis=1)
        edges |= edges.T
        if is_sketched:
            for i, j in np.argwhere(np.triu(edges)):
                exact = dot(vectors[i], vectors[j]) / max(norms[i] * norms[j], TINY)
                cosines[i, j] = cosines[j, i] = exact
        degrees = edges.sum(1).clip(1)
        return edges * cosines.clip(0) / np.maximum.outer(degrees, degrees)

    def _infer(self, logits: np.ndarray, graph: np.ndarray) -> np.ndarray:
        """Return the expected level, from a binomial prior over the levels."""
        labels = np.array(self.settings.labels)
        top, level = len(labels) - 1, np.arange(len(labels))
        log_choose = np.cumsum([0, *np.log((top - level[:-1]) / level[1:])])
        log_prior = log_choose + np.outer(logits, level)  # up to a constant for each client
        belief = softmax(log_prior)
        for _ in range(self.settings.iterations):
            disagreement = np.einsum("ij,jk", graph, 1 - belief)
            belief = softmax(log_prior - self.settings.coupling * disagreement)
        return (belief * labels).sum(1)


def _cosines(products: np.ndarray) -> np.ndarray:
    norms = np.sqrt(products.diagonal())
    return products / np.maximum(np.outer(norms, norms), TINY)


def _sketches(vectors: Vectors) -> list[np.ndarray]:
    random, size = stream(0, "sketch"), len(vectors[0])
    buckets, signs = random.integers(SKETCH, size=size), random.choice([-1.0, 1.0], size)
    return [np.bincount(buckets, signs * vector, SKETCH) for vector in vectors]
