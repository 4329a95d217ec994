"""FedPer (Arivazhagan et al., 2019): FedAvg on the body. The last layer stays with the client."""

from collections.abc import Sequence

import numpy as np

from strategies.client import Instructions
from strategies.fedavg import FedAvg, FedAvgClient
from strategies.replies import Reply
from task.files import Arrays
from task.predictor import Predictor
from task.trainer import Trained
from task.weights import Weights


class FedPerClient(FedAvgClient):
    is_personal = True

    def starting_weights(self, instructions: Instructions) -> Weights:
        body = self.received["body"]
        head = self.state.get("head", self.bench.trainer.initial.trainable[len(body) :])
        return Weights.from_sections(self.received | {"trainable": np.concatenate([body, head])})

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        body = self.bench.trainer.layout.body
        self.state["head"] = trained.weights.trainable[body:]
        return {"update": trained.update[:body]}

    def personalise(self, instructions: Instructions) -> Predictor:
        return super().personalise({**instructions, "is_new": "head" not in self.state})


class FedPer(FedAvg):
    client = FedPerClient
    has_global_model = False
    is_linear = True

    def size(self, section: str) -> int:
        return self.plan.trainer.layout.body

    def download(self, server_round: int, client: int) -> Arrays:
        sections = self.weights.sections()
        sections["body"] = sections.pop("trainable")[: self.size("update")]
        return sections

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        head = len(self.weights.trainable) - self.size("update")
        return np.pad(super().aggregate(replies), (0, head))
