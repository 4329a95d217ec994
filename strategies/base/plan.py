"""What a strategy knows of its run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from conf.schema import Config
from strategies.base.aggregator import Aggregator
from strategies.privacy.client_level import Mechanism
from task.data.examples import Examples
from task.data.signature import Signature
from task.files import Arrays
from task.models.weights import Weights
from task.objectives.base import Objective
from task.objectives.scoring import OwnScores
from task.predictor import Predictor
from task.seeds import stream
from task.training.trainer import Trainer


class Scorer(Protocol):
    def __call__(
        self, predictor: Predictor, has_curves: bool = False, by_site: bool = False
    ) -> tuple[dict[str, Any], OwnScores]: ...

    def of_constant(self, outputs: np.ndarray) -> Arrays: ...


@dataclass(frozen=True)
class Plan:
    """What a strategy knows of its run."""

    config: Config
    """The run's settings."""
    rows: Mapping[int, int]
    """Training examples by client id, in id order, without the newcomers."""
    trainer: Trainer
    aggregator: Aggregator
    score: Scorer | None = None
    """Scores on the server's data. Without it the clients evaluate."""
    server_examples: Callable[[str | None], Examples | None] = lambda path: None
    """Reads a file of unlabelled examples, or gives the server's validation set if it has one."""
    newcomers: Sequence[int] = ()
    """Clients that never train in a round, and are scored after adapting."""
    privacy_key: bytes = field(default=b"", repr=False)
    names: Mapping[int, str] = field(default_factory=dict)
    label_counts: Sequence[int] = ()
    """Over all clients' training rows."""
    signature: Signature | None = None
    has_real_sites: bool = False
    """Whether the clients keep their own data, and are no simulation."""

    def name_of(self, client: int) -> str:
        return self.names.get(client, str(client))

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def fraction(self) -> float:
        return self.config.fraction

    @property
    def objective(self) -> Objective:
        return self.trainer.objective

    @property
    def initial(self) -> Weights:
        return self.trainer.initial

    @functools.cached_property
    def active(self) -> list[int]:
        return [client for client, rows in self.rows.items() if rows]

    @property
    def cohort_size(self) -> int:
        return max(1, round(self.fraction * len(self.active)))

    def cohort(self, server_round: int) -> list[int]:
        if self.privacy:
            return self.privacy.cohort(server_round)
        random = stream(self.seed, "cohort", server_round)
        return sorted(random.choice(self._active, self.cohort_size, replace=False).tolist())

    @functools.cached_property
    def _active(self) -> np.ndarray:
        return np.array(self.active)

    @functools.cached_property
    def privacy(self) -> Mechanism | None:
        if self.config.egress.updates != "clipped":
            return None
        return Mechanism(self.config.privacy, self.fraction, self.active, self.privacy_key)
