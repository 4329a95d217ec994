"""FedProx (Li et al., 2020): FedAvg with the penalty (mu / 2) * |y - x|².

client:  y <- y - lr * (g + mu * (y - x))
"""

import numpy as np
from flwr.common import Scalar

from conf import schema
from strategies.client import Instructions
from strategies.fedavg import FedAvg, FedAvgClient
from task.sgd import Correction


class FedProxClient(FedAvgClient):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction(pull=instructions["proximal_mu"])


class FedProx(FedAvg):
    client = FedProxClient

    class Settings(schema.Settings):
        mu: schema.NonNegative

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        return {"proximal_mu": self.settings.mu}
