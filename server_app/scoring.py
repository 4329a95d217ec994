"""Score a predictor on the server's data: pooled, and on each client's share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from conf.schema import Regression
from strategies.plan import OwnScores
from task.predictor import Predictor
from task.scoring import split_scores
from task.shares import Shares
from task.sources.regression import distance_to_optimum
from task.trainer import Trainer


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
            for client, rows in zip(
                self.clients, self.shares.held_out.get(split, ()), strict=False
            ):
                if len(rows):
                    own[split][client] = scoring.headline_of(examples.labels[rows], outputs[rows])
        scores = split_scores(scoring, tallies)
        if isinstance(self.shares.config.task, Regression) and len(predictor.models) == 1:
            scores["distance"] = distance_to_optimum(predictor.models[0].trainable, data.train)
        return scores, own
