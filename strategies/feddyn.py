"""FedDyn (Acar et al., 2021): a linear term that grows until the clients' optima agree.

client:  y <- y - lr * (g + alpha * (y - x + s_i));  s_i <- s_i + (y - x)
server:  s <- s + sum of population_share * (y - x);  x <- x + sum of cohort_share * (y - x) + s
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
from task.vectors import weighted_sum


class FedDynClient(Client):
    only_trains = True

    def correction(self, instructions: Instructions) -> Correction:
        alpha, moved = self.settings.alpha, self.state.get("moved")
        return Correction(pull=alpha, offset=None if moved is None else alpha * moved)

    def settle(self, received: Arrays) -> None:
        self.state["moved"] = self.state.get("moved", 0) + received["update"]


class FedDyn(FedAvg):
    client = FedDynClient
    needs_sgd = is_linear = True
    refuses: ClassVar[Mapping[str, str]] = {
        "aggregator": "the rule's errors would pile up in the server's sum of updates",
        "privacy.noise": "the noise would pile up in the server's sum of updates",
        "server_opt": "the server's sum of updates assumes the plain step",
    }

    class Settings(schema.Settings):
        alpha: schema.Positive
        """The strength of the pull towards the global model, and of the linear term."""

    def initial_state(self) -> State:
        return {"moved": np.zeros_like(self.weights.trainable)}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        moves = weighted_sum((r["update"] for r in replies), (r.population_share for r in replies))
        self.state["moved"] = (self.state["moved"] + moves).astype(np.float32)
        return super().aggregate(replies) + self.state["moved"]
