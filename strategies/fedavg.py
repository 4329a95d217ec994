"""FedAvg (McMahan et al., 2017).

client:  y <- y - lr * g, from y = x
server:  x <- x + sum of cohort_share * (y - x)
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from strategies.base.client import Client
from strategies.base.replies import Reply, weighted_mean
from strategies.base.strategy import Strategy


class FedAvgClient(Client):
    """Plain local training, which is what the base class does."""


class FedAvg(Strategy):
    client: ClassVar[type[Client]] = FedAvgClient
    is_linear = True

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return weighted_mean(replies, "update")
