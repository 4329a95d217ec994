"""Deal the training rows out to clients. Every row goes to exactly one, in a single pass."""

import numpy as np

from conf.schema import Dirichlet, Partition
from task.seeds import stream


def split_rows(
    partition: Partition, labels: np.ndarray, clients: int, seed: int
) -> list[np.ndarray]:
    """Return each client's row numbers. A client may be left with none."""
    random = stream(seed, "partition")
    if isinstance(partition, Dirichlet):
        owners = _dirichlet(labels, clients, partition.alpha, random)
    else:
        owners = random.permutation(len(labels)) % clients
    sizes = np.bincount(owners, minlength=clients)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])


def _dirichlet(
    labels: np.ndarray, clients: int, alpha: float, random: np.random.Generator
) -> np.ndarray:
    """Share out each class in its own Dirichlet proportions."""
    owners = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        edges = np.cumsum(random.dirichlet(np.full(clients, alpha)))[:-1]
        # Evenly spaced points with a random start round each share up or down without bias.
        points = (np.arange(len(rows)) + random.random()) / len(rows)
        owners[rows] = np.searchsorted(edges, points, side="right")
    return owners
