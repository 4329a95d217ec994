"""What a strategy knows of its run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conf.schema import Config
from strategies.parts.aggregator import Aggregator
from strategies.parts.privacy import Mechanism
from task.data.examples import Examples
from task.models.weights import Weights
from task.objectives.scoring import Scoring
from task.predictor import Predictor
from task.training.trainer import Trainer

OwnScores = dict[str, dict[int, float]]
"""For `val` and `test`, the headline score of each client on its own rows."""


@dataclass(frozen=True)
class Plan:
    config: Config
    rows: Mapping[int, int]
    """Training examples by client id, in id order, without the newcomers."""
    trainer: Trainer
    aggregator: Aggregator
    score: Callable[[Predictor], tuple[dict[str, Any], OwnScores]] | None = None
    """Scores on the server's data. Without it the clients evaluate."""
    server_examples: Callable[[str | None], Examples | None] = lambda path: None
    """Reads a file of unlabelled examples, or gives the server's validation set if it has one."""
    newcomers: Sequence[int] = ()
    """Clients that never train in a round, and are scored after adapting."""
    privacy_key: bytes = field(default=b"", repr=False)

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def fraction(self) -> float:
        return self.config.fraction

    @property
    def scoring(self) -> Scoring:
        return self.trainer.scoring

    @property
    def initial(self) -> Weights:
        return self.trainer.initial

    @functools.cached_property
    def active(self) -> list[int]:
        return [client for client, rows in self.rows.items() if rows]

    @property
    def cohort_size(self) -> int:
        return max(1, round(self.fraction * len(self.active)))

    @functools.cached_property
    def privacy(self) -> Mechanism | None:
        if self.config.privacy.noise is None:
            return None
        return Mechanism(self.config.privacy, self.fraction, self.active, self.privacy_key)
