"""Score a predictor on the server's data: pooled, and on each client's or site's share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from task.data.examples import Examples
from task.data.parts import Parts
from task.files import Arrays
from task.loading.shares import SPLITS, Shares
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import (
    OwnScores,
    constant_tally,
    curves_of,
    left_out_of,
    scores_of,
    site_scores,
    split_scores,
)
from task.predictor import Predictor
from task.readers.builtin.regression import distance_to_optimum
from task.training.trainer import Trainer


@dataclass(frozen=True)
class ServerScoring:
    trainer: Trainer
    shares: Shares
    clients: Sequence[int]
    names: Mapping[int, str]
    has_optimum: bool
    """Whether the task is `regression`, whose best weights are known."""

    def __call__(
        self, predictor: Predictor, has_curves: bool = False, by_site: bool = False
    ) -> tuple[dict[str, Any], OwnScores]:
        data, objective = self.shares.data, self.trainer.objective
        own: OwnScores = {split: {} for split in self.shares.held_out}
        tallies, details = {}, dict[str, Any]()
        for split, examples in data.held_out.items():
            if not len(examples):
                continue
            scored = ScoredRows(
                objective, examples.labels, predictor.outputs(self.trainer, examples)
            )
            tallies[split] = scored.tally
            if is_of_sites := data.settings.min_rows > 1 and examples.sites is not None:
                tallies[split], thin = _as_sites_tell(scored, examples, data.settings.min_rows)
                if split == "test" and has_curves and (left_out := self._left_out(thin)):
                    details["left_out"] = left_out
            if is_of_sites and split in own:  # whose one client holds them all
                metric = scores_of(objective, tallies[split]).get(objective.metric)
                own[split] = {} if metric is None else {self.clients[0]: metric}
            elif split in own:
                each = scored.metric_by_site(self.shares.held_out[split].owners)
                own[split] = {self.clients[part]: score for part, score in each.items()}
            if split == "test" and has_curves:
                details["curves"] = curves_of(objective, tallies[split])
            if split == "test" and by_site:
                details["sites"] = self._by_site(scored)
        scores = split_scores(objective, tallies) | details
        if self.has_optimum and len(predictor.models) == 1:
            scores["distance"] = distance_to_optimum(predictor.models[0].trainable, data.train)
        return scores, own

    def of_constant(self, outputs: np.ndarray) -> Arrays:
        return constant_tally(self.trainer.objective, self.shares.data.test.labels, outputs)

    def _left_out(self, thin: Sequence[int]) -> dict[str, list[str]]:
        data = self.shares.data
        names, tested = data.raw.site_names, np.asarray(data.test.sites)
        unscored = [name for site, name in enumerate(names) if site not in tested]
        return left_out_of(self.trainer.objective, [names[site] for site in thin], unscored)

    def _by_site(self, test: ScoredRows) -> dict[str, Any]:
        """Where the rows name their sites, go by those, however the clients hold them."""
        shares, data, objective = self.shares, self.shares.data, self.trainer.objective
        names = [self.names[client] for client in self.clients]
        parts = [shares.train, *(shares.held_out[split] for split in SPLITS)]
        if shares.site_names:
            names, splits = [*shares.site_names], (data.train, data.validation, data.test)
            parts = [Parts(np.asarray(each.sites), len(names)) for each in splits]
        return {
            name: site_scores(objective, [*map(len, rows)], test.select(rows[-1]).tally)
            for name, *rows in zip(names, *parts, strict=True)
        }


def _as_sites_tell(
    scored: ScoredRows, examples: Examples, min_rows: int
) -> tuple[Arrays, list[int]]:
    """Return the pooled tally of `task.sites`, and the sites with a small class.

    It lacks what a federation's lacks, so that the two are compared on the same rows.
    """
    total, thin, people = dict(scored.tally), [], examples.people
    for site, rows in enumerate(Parts(np.asarray(examples.sites))):
        if len(rows):
            own = scored.select(rows)
            told, is_partial = own.told(None if people is None else people[rows], min_rows)
            total = {name: sums - own.tally[name] + told[name] for name, sums in total.items()}
            if is_partial:
                thin.append(site)
    return total, thin
