"""q-FFL (Li, Sanjabi, Beirami and Smith, 2020): clients that the model serves worse count for more.

client:  as FedAvg, and sends F, its loss at x
server:  x <- x + sum of F^q * (y - x) / sum of (F^q + q * F^(q - 1) * |y - x|² / lr)
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.base.replies import Reply, Role
from strategies.base.strategy import Strategy
from strategies.transport.wire import MalformedError
from task.files import Arrays
from task.models.weights import Weights
from task.training.schedule import learning_rate
from task.training.trainer import Trained
from task.vectors import square, weighted_sum

LEAST_LOSS = 1e-10


class QFflClient(Client):
    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        each = [(float(batch.loss), len(batch.labels)) for batch in self.batches(start)]
        losses, rows = np.transpose(each)
        return {"update": trained.update, "start_loss": np.average(losses, weights=rows)}


class QFfl(Strategy):
    client = QFflClient
    needs_sgd = weighs_equally = True
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE, "start_loss": Role.STATISTIC}

    class Settings(schema.Settings):
        q: schema.NonNegative
        """The power of its loss by which a client counts. 0 is FedAvg with equal weights; more is
        fairer, and takes shorter steps."""

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        if sections["start_loss"] < 0:
            raise MalformedError("its loss is negative, and q-FFL takes powers of it")

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        q, rate = self.settings.q, learning_rate(self.plan.config.local, self.round)
        losses = np.array([reply["start_loss"] for reply in replies]) + LEAST_LOSS
        weights = (losses / losses.max()) ** q  # the divisor cancels, and keeps them finite
        squares = np.array([square(reply["update"]) for reply in replies])
        total = (weights * (1 + q * squares / (rate * losses))).sum()
        return weighted_sum((reply["update"] for reply in replies), weights / total)
