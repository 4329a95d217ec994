"""Score a predictor on the server's data: pooled, and on each client's share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from conf.schema import Regression
from strategies.base.plan import OwnScores
from task.data.readers.regression import distance_to_optimum
from task.data.shares import Shares
from task.objectives.scoring import split_scores
from task.predictor import Predictor
from task.training.trainer import Trainer


@dataclass(frozen=True)
class ServerScoring:
    trainer: Trainer
    shares: Shares
    clients: Sequence[int]

    def __call__(self, predictor: Predictor) -> tuple[dict[str, Any], OwnScores]:
        data, scoring = self.shares.data, self.trainer.scoring
        own: OwnScores = {split: {} for split in self.shares.held_out}
        tallies = {}
        for split, examples in data.held_out.items():
            if not len(examples):
                continue
            outputs = predictor.outputs(self.trainer, examples)
            tallies[split] = scoring.tally(examples.labels, outputs)
            if split in own:
                each = scoring.headlines(examples.labels, outputs, self.shares.owners[split])
                pairs = zip(self.clients, each.tolist(), strict=False)
                own[split] = {client: score for client, score in pairs if not math.isnan(score)}
        scores = split_scores(scoring, tallies)
        if isinstance(self.shares.config.task, Regression) and len(predictor.models) == 1:
            scores["distance"] = distance_to_optimum(predictor.models[0].trainable, data.train)
        return scores, own
