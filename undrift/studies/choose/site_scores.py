"""Score a method at deployed sites by queries, as `HeldOut` does on rows that are here."""

from dataclasses import dataclass

import numpy as np

from strategies.runtime.comparison_queries import ComparedScores
from task.files import Arrays
from task.objectives.base import Objective
from undrift.studies.backend import Sites
from undrift.studies.choose.site_answers import Tested, merit_from, scores_from


@dataclass(frozen=True)
class SiteScores:
    """Under secure aggregation only the mean over the sites is known, so they count as one."""

    sites: Sites
    objective: Objective
    own_round: int | None = None
    constant: np.ndarray | None = None

    def merit(self) -> tuple[float, float]:
        query = ComparedScores(split="val", own_round=self.own_round, constant=self.constant)
        return merit_from(self._answers(query), self.objective)

    def tested(self, has_tallies: bool) -> Tested:
        query = ComparedScores.of_test(
            self.objective, has_tallies, own_round=self.own_round, constant=self.constant
        )
        return scores_from(self._answers(query), self.sites.config.egress.is_masked)

    def _answers(self, query: ComparedScores) -> list[Arrays]:
        """A small site may sit out in some splits, so each keeps its place."""
        if self.sites.config.egress.is_masked:
            return [self.sites.sum(query)]
        answers = self.sites.each(query)
        return [answers.get(name) or query.blank() for name in self.sites.invited]
