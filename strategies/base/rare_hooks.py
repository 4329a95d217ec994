"""The server's hooks for algorithms whose reports, cohorts or models are out of the ordinary."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from conf import schema
from strategies.base.plan import Plan
from strategies.base.replies import Reply, weighted_mean
from task.cells import Table
from task.models.weights import Weights
from task.predictor import Predictor


class RareHooks:
    needs_everyone: ClassVar[bool] = False
    """Whether every client must take part in every round."""
    trains_clients: ClassVar[bool] = True
    """With False, a round is the queries of `between_rounds` alone."""
    refuses: ClassVar[Mapping[str, str]] = {}
    """Why it is unsound with an `aggregator`, `server_opt`, `codec`, `refit` or `privacy.noise`."""
    remedies: ClassVar[Sequence[str]] = ("lower local.lr", "set local.clip")
    """What a run that diverges suggests."""

    plan: Plan
    weights: Weights

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        """Raise `BadInputError` for settings that the algorithm cannot serve."""

    def cohort(self, server_round: int) -> list[int]:
        """Return the clients that train in a round."""
        return self.plan.cohort(server_round)

    def buffer_size(self) -> int | None:
        """With a number, clients do not wait for each other, and a round is that many arrivals."""
        return None

    def size(self, section: str) -> int:
        """Return how many values a section of this round's reports has."""
        return len(self.weights.trainable)

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        """Raise `MalformedError` for a report whose shapes are right and values impossible."""

    def merge_buffers(self, replies: Sequence[Reply]) -> np.ndarray:
        return weighted_mean(replies, "buffers")

    def predictor(self) -> Predictor:
        """Return the global model."""
        return Predictor([self.weights])

    def reason_to_stop(self) -> str | None:
        """Say, from `self.state`, why no more rounds are needed."""
        return None

    def result_tables(self) -> Mapping[str, Table]:
        """Return tables for the run folder, by the stems of their CSV files."""
        return {}
