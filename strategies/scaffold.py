"""SCAFFOLD (Karimireddy et al., 2020), weighted by sample count.

client:  y <- y - lr * (g - c_i + c)
         option 1:  c_i' = the client's gradient at x
         option 2:  c_i' = c_i - c + (x - y) / reach
server:  x as in FedAvg;  c <- c + sum of population_share * (c_i' - c_i)

For plain SGD `reach` is the paper's steps * lr. With momentum it is the distance that those
steps really cover along a unit gradient, which keeps c_i a mean of the client's gradients.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
from flwr.common import Scalar

from conf import schema
from strategies.client import Client, Instructions
from strategies.fedavg import FedAvg
from strategies.replies import Reply, Role
from task.files import Arrays, State
from task.metrics import weighted_sum
from task.sgd import Correction
from task.trainer import Trained
from task.weights import Weights


class ScaffoldClient(Client):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction(offset=instructions["variate"] - self.state.get("variate", 0))

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        variate = self.state.get("variate", 0)
        if self.settings.option == 1:
            change = self.bench.trainer.gradient(start, self.bench.examples, self.turn) - variate
        else:
            change = trained.update / -trained.reach - instructions["variate"]
        self.state["variate"] = variate + change
        return {"update": trained.update, "variate_change": change}


class Scaffold(FedAvg):
    client = ScaffoldClient
    needs_sgd = True
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE, "variate_change": Role.VARIATE}

    class Settings(schema.Settings):
        option: Literal[1, 2]

    def initial_state(self) -> State:
        return {"variate": np.zeros_like(self.weights.trainable)}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        return {"variate": self.state["variate"]}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        # Shares of everyone, not of the cohort: c stays the weighted sum of all the c_i.
        shares = [reply.population_share for reply in replies]
        change = weighted_sum([reply["variate_change"] for reply in replies], shares)
        self.state["variate"] = (self.state["variate"] + change).astype(np.float32)
        return super().aggregate(replies)
