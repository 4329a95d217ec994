"""FedPer (Arivazhagan et al., 2019): FedAvg on the body. The last layer stays with the client."""

import numpy as np

from strategies.base.client import Instructions
from strategies.families.body import BodyAveraging
from strategies.fedavg import FedAvgClient
from task.files import Arrays
from task.models.weights import Weights
from task.training.trainer import Trained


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

    def needs_adapting(self, instructions: Instructions) -> bool:
        return "head" not in self.state


class FedPer(BodyAveraging):
    client = FedPerClient
    has_global_model = False

    def download(self, server_round: int, client: int) -> Arrays:
        sections = self.weights.sections()
        sections["body"] = sections.pop("trainable")[: self.size("update")]
        return sections
