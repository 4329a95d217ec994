"""FedRS (Li and Zhan, 2021): train with the logits of the labels that a client lacks shrunk."""

import torch

import undrift


class FedRsClient(undrift.Client):
    def loss(self, batch: undrift.Batch) -> torch.Tensor:
        scales = torch.where(self.label_counts > 0, 1, self.settings.alpha)
        return batch.loss_of(scales * batch.outputs)


class FedRs(undrift.FedAvg):
    client = FedRsClient

    class Settings(undrift.Settings):
        alpha: float
