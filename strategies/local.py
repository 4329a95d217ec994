"""Training alone, from the shared initial weights, in the rounds that a client is drawn for."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from strategies.base.client import Instructions
from strategies.base.replies import Reply, Role
from strategies.base.strategy import Strategy
from strategies.fedavg import FedAvgClient
from task.files import Arrays
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.trainer import Trained


class KeepingClient(FedAvgClient):
    """Predicts with the model that it last trained. One that never has, adapts first."""

    is_personal = adapts_with_correction = True

    def keep(self, weights: Weights) -> None:
        self.state |= weights.sections("own.")

    def kept(self) -> Weights | None:
        return Weights.from_sections(self.state, "own.") if "own.trainable" in self.state else None

    def personalise(self, instructions: Instructions) -> Predictor:
        return Predictor([kept]) if (kept := self.kept()) else super().personalise(instructions)

    def needs_adapting(self, instructions: Instructions) -> bool:
        return True


class LocalClient(KeepingClient):
    shares_buffers = False

    def starting_weights(self, instructions: Instructions) -> Weights:
        return self.kept() or self.context.trainer.initial

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        self.keep(trained.weights)
        return {}


class Local(Strategy):
    client = LocalClient
    has_global_model = False
    sends: ClassVar[Mapping[str, Role]] = {}
    refuses: ClassVar[Mapping[str, str]] = {
        "codec": "nothing is sent",
        "server_opt": "its server takes no step along a mean update",
    }

    def download(self, server_round: int, client: int) -> Arrays:
        return {}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return np.zeros(())
