"""What FedPer and FedBABU share: FedAvg on every layer but the last."""

from collections.abc import Sequence

import numpy as np

from strategies.base.replies import Reply
from strategies.fedavg import FedAvg


class BodyAveraging(FedAvg):
    is_linear = True

    def size(self, section: str) -> int:
        return self.plan.trainer.layout.body

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        head = len(self.weights.trainable) - self.size("update")
        return np.pad(super().aggregate(replies), (0, head))
