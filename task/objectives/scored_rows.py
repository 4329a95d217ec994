"""The one way to score a model's outputs: over all rows, or within each site."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from task.data.parts import Parts
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.defaults import TalliedRows
from task.objectives.scoring import is_error, scores_of, tally_of


@dataclass(frozen=True)
class ScoredRows:
    """Labels beside a model's outputs. The server, a site and a study all score through it."""

    objective: Objective
    labels: np.ndarray
    outputs: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, rows: np.ndarray) -> "ScoredRows":
        return ScoredRows(self.objective, self.labels[rows], self.outputs[rows])

    @functools.cached_property
    def tally(self) -> Arrays:
        return tally_of(self.objective, self.labels, self.outputs)

    def told(self, persons: np.ndarray | None, min_rows: int) -> tuple[Arrays, bool]:
        """Return the tally as it may leave a site, and whether any score is lost."""
        if min_rows == 1:
            return self.tally, False
        rows = TalliedRows(self.labels, self.outputs, persons, min_rows)
        return self.objective.protected(self.tally, rows)

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        """Those that these rows define."""
        return scores_of(self.objective, self.tally) if len(self) else {}

    @property
    def metric(self) -> float | None:
        """The score that the run follows, if these rows define it."""
        return self.metric_by_site(np.zeros(len(self), np.int64)).get(0)

    def merit(self, metric: float) -> tuple[float, float]:
        """Return what picking a model maximises: a value of the metric, and the loss for ties."""
        sign = -1 if is_error(self.objective, self.objective.metric) else 1
        return -math.inf if math.isnan(metric) else sign * metric, -self.scores["loss"]

    def by_site(self, sites: np.ndarray) -> Iterator[tuple[int, "ScoredRows"]]:
        """Yield each site that has rows. `sites` numbers each row's site, or client."""
        return ((site, self.select(rows)) for site, rows in enumerate(Parts(sites)) if len(rows))

    def metric_by_site(self, sites: np.ndarray) -> dict[int, float]:
        """Return the run's metric at each site whose rows define it."""
        objective, metric = self.objective, self.objective.metric
        if len(self) and metric == objective.headline:
            each = objective.headlines(self.labels, self.outputs, sites)
            if each is not None:
                return {site: s for site, s in enumerate(each.tolist()) if not math.isnan(s)}
        return {n: own.scores[metric] for n, own in self.by_site(sites) if metric in own.scores}
