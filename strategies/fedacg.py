"""FedACG (Kim, Kim and Han, 2024): clients start from where the server's momentum is heading.

client:  FedProx from, and pulled towards, x' = x + momentum * u
server:  u <- momentum * u + sum of cohort_share * (y - x');  x <- x + u
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.base.replies import Reply
from strategies.fedavg import FedAvg
from task.files import Arrays, State
from task.training.sgd import Correction


class FedAcgClient(Client):
    only_trains = True

    def correction(self, instructions: Instructions) -> Correction:
        return Correction(pull=self.settings.mu)


class FedAcg(FedAvg):
    client = FedAcgClient
    is_linear = True
    refuses: ClassVar[Mapping[str, str]] = {"server_opt": "its server has a momentum of its own"}

    class Settings(schema.Settings):
        momentum: schema.BelowOne
        """The paper's lambda: the server's momentum, by which clients also look ahead."""
        mu: schema.NonNegative
        """The strength of the pull towards the point that a client starts from."""

    def initial_state(self) -> State:
        return {"lead": np.zeros_like(self.weights.trainable)}

    def download(self, server_round: int, client: int) -> Arrays:
        return self.weights.sections() | {"trainable": self.weights.trainable + self.state["lead"]}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        step = self.state["lead"] + super().aggregate(replies)
        self.state["lead"] = (self.settings.momentum * step).astype(np.float32)
        return step
