"""Score a method at deployed sites by queries, as `HeldOut` does on rows that are here."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from strategies.runtime.comparison_queries import TALLY, ComparedScores
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.scoring import blank_tally, histograms_of, is_error
from undrift.statistics.jackknife import Scored
from undrift.studies.backend import Sites
from undrift.studies.choose.held_out import ALL_ROWS, MOST_TALLIED, Tested


@dataclass(frozen=True)
class SiteScores:
    """Under secure aggregation only the mean over the sites is known, so they count as one."""

    sites: Sites
    objective: Objective
    own_round: int | None = None
    constant: np.ndarray | None = None

    def merit(self) -> tuple[float, float]:
        """Return what tuning maximises: the validation score, and then the loss for ties."""
        answers = self._answers(split="val")
        metric = float(_ratio(sum(answer["score"] for answer in answers)))
        loss = float(_ratio(sum(answer["loss"] for answer in answers)))
        sign = -1 if is_error(self.objective, self.objective.metric) else 1
        return -math.inf if math.isnan(metric) else sign * metric, -loss

    def tested(self, has_tallies: bool) -> Tested:
        tally = blank_tally(self.objective) if has_tallies else {}
        answers = self._answers(
            split="test",
            tally={name: sums.shape for name, sums in tally.items()},
            histograms=sorted(histograms_of(self.objective)),
        )
        scores, without, units = (
            np.array([answer[name] for answer in answers]) for name in ("score", "without", "units")
        )
        each = Scored(_ratio(scores), _ratio(without), units.round().astype(np.int64))
        tallies = {
            site: {name: answer[TALLY + name] for name in tally}
            for site, answer in enumerate(answers)
            if answer["units"]
        }
        size = len(answers) * sum(sums.size for sums in tally.values())
        if self._is_masked or size > MOST_TALLIED:
            tallies = {ALL_ROWS: {n: sum(own[n] for own in tallies.values()) for n in tally}}
        named = {f"{site}.{k}": v for site, own in tallies.items() for k, v in own.items()}
        return Tested(each, each, named)

    @property
    def _is_masked(self) -> bool:
        return self.sites.config.egress.is_masked

    def _answers(self, **wanted: Any) -> list[Arrays]:
        """What a site withholds counts as a score that its rows do not define."""
        query = ComparedScores(own_round=self.own_round, constant=self.constant, **wanted)
        answers = [self.sites.sum(query)] if self._is_masked else self.sites.each(query).values()
        return [{name: np.nan_to_num(sums) for name, sums in own.items()} for own in answers]


def _ratio(pairs: Any) -> np.ndarray:
    """Divide each total by the count beside it, which masking has rounded a little."""
    counts = pairs[..., 1].round()
    return pairs[..., 0] / np.where(counts, counts, np.nan)
