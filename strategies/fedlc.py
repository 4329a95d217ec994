"""FedLC (Zhang et al., 2022): train with the logits of a client's rare labels lowered.

client:  loss(logit_c - tau * n_c^(-1/4)), where n_c is its own count of class c
server:  as FedAvg
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from conf import schema
from strategies.base.client import Client
from strategies.families.losses import ABSENT, OnLogits
from task.training.batch import Batch


class FedLcClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        margins = self.settings.tau * self.label_counts.clamp(min=self.settings.absent) ** -0.25
        return batch.loss_of(batch.outputs - margins)


class FedLc(OnLogits):
    client = FedLcClient

    class Settings(schema.Settings):
        tau: schema.NonNegative
        """How far the logits of a client's rare labels are lowered in training."""
        absent: Annotated[float, Field(ge=ABSENT, le=1)] = ABSENT
        """What a label that the client lacks counts as, since the formula has no value at 0. Near
        0 such labels leave the loss, and are never ranked against the client's own."""
