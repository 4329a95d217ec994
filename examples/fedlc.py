"""FedLC (Zhang et al., 2022): train with the logits of a client's rare labels lowered."""

from torch import Tensor, nn

import undrift


class FedLcClient(undrift.Client):
    def loss(self, batch: undrift.Batch) -> Tensor:
        margins = self.settings.tau * self.label_counts.clamp(min=1e-8) ** -0.25
        return nn.functional.cross_entropy(batch.outputs - margins, batch.labels)


class FedLc(undrift.FedAvg):
    client = FedLcClient

    class Settings(undrift.Settings):
        tau: float
