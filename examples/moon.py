"""MOON (Li, He and Song, 2021): keep features near the global model's, and far from last time's."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

import undrift


class MoonClient(undrift.Client):
    def loss(self, batch: undrift.Batch) -> Tensor:
        previous = self.state.get("previous", self.global_weights)
        near, far = (
            cosine_similarity(batch.features, batch.frozen(weights).features)
            for weights in (self.global_weights, previous)
        )
        contrast = softplus((far - near) / self.settings.temperature).mean()
        return batch.loss + self.settings.mu * contrast

    def report(self, start: undrift.Weights, trained: Any, instructions: Any) -> dict[str, Any]:
        self.state["previous"] = trained.weights
        return {"update": trained.update}


class Moon(undrift.FedAvg):
    client = MoonClient

    class Settings(undrift.Settings):
        mu: float
        temperature: float
