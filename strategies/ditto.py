"""Ditto (Li, Hu, Beirami and Smith, 2021): beside FedAvg, each client trains a model of its own.

client:  FedAvg's round, and as many steps v <- v - lr * (g(v) + strength * (v - x))
server:  as FedAvg
"""

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.fedavg import FedAvg
from task.files import Arrays
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.sgd import Correction
from task.training.trainer import Trained


class DittoClient(Client):
    is_personal = True

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        pull = Correction(pull=self.settings.strength, anchor=start.trainable)
        self.state["own"] = self.train(self.state.get("own", start), pull).weights
        return {"update": trained.update}

    def personalise(self, instructions: Instructions) -> Predictor:
        pull = Correction(pull=self.settings.strength)
        return Predictor([self.state.get("own") or self.adapt(self.own_start(instructions), pull)])


class Ditto(FedAvg):
    client = DittoClient

    class Settings(schema.Settings):
        strength: schema.NonNegative
        """The paper's lambda: the pull of a client's own model towards the global one."""
