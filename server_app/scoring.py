"""Score a predictor on the server's data: pooled, and on each client's or site's share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from task.data.parts import Parts
from task.files import Arrays
from task.loading.shares import SPLITS, Shares
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import (
    OwnScores,
    constant_tally,
    curves_of,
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
            if split in own:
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
