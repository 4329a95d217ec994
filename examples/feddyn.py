"""FedDyn (Acar et al., 2021): a linear term that grows until the clients' optima agree.

client:  y <- y - lr * (g - h_i + alpha * (y - x));  h_i <- h_i - alpha * (y - x)
server:  h <- h - alpha * sum of population_share * (y - x);  x <- mean y - h / alpha
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import undrift


class FedDynClient(undrift.FedAvgClient):
    def correction(self, instructions: Mapping[str, Any]) -> undrift.Correction:
        offset = -self.state["gradient"] if "gradient" in self.state else None
        return undrift.Correction(pull=self.settings.alpha, offset=offset)

    def settle(self, received: dict[str, np.ndarray]) -> None:
        change = self.settings.alpha * received["update"]
        self.state["gradient"] = self.state.get("gradient", 0) - change


class FedDyn(undrift.FedAvg):
    client = FedDynClient
    needs_sgd = weighs_equally = True

    class Settings(undrift.Settings):
        alpha: float

    def initial_state(self) -> dict[str, Any]:
        return {"gradient": np.zeros(len(self.weights.trainable))}

    def aggregate(self, replies: Sequence[undrift.Reply]) -> np.ndarray:
        for reply in replies:
            self.state["gradient"] -= self.settings.alpha * reply.population_share * reply["update"]
        return super().aggregate(replies) - self.state["gradient"] / self.settings.alpha
