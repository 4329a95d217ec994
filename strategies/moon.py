"""MOON (Li, He and Song, 2021): keep features near the global model's, and far from last time's.

client:  loss + mu * softplus((cos(z, z of its last model) - cos(z, z of x)) / T)
server:  as FedAvg

z is what enters the head. The paper puts a projection before it, which we leave to the model.
"""

from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.families.losses import OnFeatures
from task.files import Arrays
from task.models.weights import Weights
from task.training.batch import Batch
from task.training.trainer import Trained


class MoonClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        if "previous" not in self.state:
            return batch.loss
        near, far = (
            cosine_similarity(batch.features, batch.frozen(weights).features, dim=-1)
            for weights in (self.global_weights, self.state["previous"])
        )
        contrast = softplus((far - near) / self.settings.temperature).mean()
        return batch.loss + self.settings.mu * contrast

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        self.state["previous"] = trained.weights
        return {"update": trained.update}


class Moon(OnFeatures):
    client = MoonClient

    class Settings(schema.Settings):
        mu: schema.NonNegative
        """The weight of the contrastive loss."""
        temperature: schema.Positive
        """The temperature of the contrastive loss."""
