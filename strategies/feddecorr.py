"""FedDecorr (Shi et al., 2023): keep the features from collapsing into a few directions.

client:  loss + beta * mean over j != k of (Z'Z)_jk² / b, where Z is a batch's b rows of features,
         each standardised
server:  as FedAvg
"""

from torch import Tensor

from conf import schema
from strategies.base.client import Client
from strategies.families.losses import OnFeatures
from task.training.batch import Batch

LEAST_VARIANCE = 1e-8


class FedDecorrClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        features = batch.features.flatten(0, -2)
        rows, width = features.shape
        if min(rows, width) < 2:
            return batch.loss
        scores = (features - features.mean(0)) / (features.var(0) + LEAST_VARIANCE).sqrt()
        # Both products have the same sum of squares, and one is smaller.
        products = scores @ scores.T if rows < width else scores.T @ scores
        between = products.square().sum() - scores.square().sum(0).square().sum()
        return batch.loss + self.settings.beta * between / (width * (width - 1) * rows)


class FedDecorr(OnFeatures):
    client = FedDecorrClient

    class Settings(schema.Settings):
        beta: schema.NonNegative
        """The weight of the features' correlations in the loss. Their term grows with
        `local.batch_size`."""
