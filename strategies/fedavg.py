"""FedAvg (McMahan et al., 2017).

client:  y <- y - lr * g, from y = x
server:  x <- x + sum of cohort_share * (y - x)
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from strategies.base.client import Client, Instructions
from strategies.base.replies import Reply
from strategies.base.strategy import Strategy, weighted_mean
from task.files import Arrays
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained


class FedAvgClient(Client):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction()

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        return {"update": trained.update}


class FedAvg(Strategy):
    client: ClassVar[type[Client]] = FedAvgClient
    is_linear = True

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return weighted_mean(replies, "update")
