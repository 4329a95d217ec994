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
    """Plain local training, the same as `Client`."""


class FedAvg(Strategy):
    """Steps by the mean update, weighted by examples. The usual base class of a strategy."""

    client: ClassVar[type[Client]] = FedAvgClient
    is_linear = True

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return weighted_mean(replies, "update")
