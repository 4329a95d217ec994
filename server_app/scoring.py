"""Score a predictor on the server's data: pooled, and on each client's share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from task.data.readers.regression import distance_to_optimum
from task.data.shares import Shares
from task.objectives.scoring import OwnScores, headline_by_owner, split_scores, tally_of
from task.predictor import Predictor
from task.training.trainer import Trainer


@dataclass(frozen=True)
class ServerScoring:
    trainer: Trainer
    shares: Shares
    clients: Sequence[int]
    has_optimum: bool
    """Whether the task is `regression`, whose best weights are known."""

    def __call__(self, predictor: Predictor) -> tuple[dict[str, Any], OwnScores]:
        data, objective = self.shares.data, self.trainer.objective
        own: OwnScores = {split: {} for split in self.shares.held_out}
        tallies = {}
        for split, examples in data.held_out.items():
            if not len(examples):
                continue
            outputs = predictor.outputs(self.trainer, examples)
            tallies[split] = tally_of(objective, examples.labels, outputs)
            if split in own:
                each = headline_by_owner(
                    objective, examples.labels, outputs, self.shares.owners[split]
                )
                own[split] = {self.clients[part]: score for part, score in each.items()}
        scores = split_scores(objective, tallies)
        if self.has_optimum and len(predictor.models) == 1:
            scores["distance"] = distance_to_optimum(predictor.models[0].trainable, data.train)
        return scores, own
