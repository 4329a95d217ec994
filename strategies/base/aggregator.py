"""The base of every aggregation rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from conf import schema
from task.vectors import weighted_sum

Vectors = Sequence[np.ndarray]


class Aggregator(ABC):
    """An aggregation rule turns a cohort's vectors into one. It keeps nothing between rounds."""

    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """The keys below `aggregator.`, read as `self.settings`."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.notes: dict[str, np.ndarray] = {}
        """What to log after `combine`, each with a value for every vector. A name that Undrift uses
        gets the prefix `rule_`."""

    @property
    def fewest(self) -> int:
        """The replies that a round needs."""
        return 1

    @abstractmethod
    def combine(self, vectors: Vectors, shares: np.ndarray) -> np.ndarray:
        """Return one vector. `vectors` are read-only and in client order, and `shares` sum to 1."""

    def combine_buffers(self, buffers: Vectors, shares: np.ndarray) -> np.ndarray:
        """Called after `combine` on the updates. Must not extrapolate: these hold variances."""
        return weighted_sum(buffers, shares)
