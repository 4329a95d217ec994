"""FedNTD (Lee et al., 2022): keep what the global model knows of each row's wrong classes.

client:  loss + beta * T² * KL(q_x | q_y), where q = softmax(logits / T) without the true class
server:  as FedAvg
"""

import logging

from torch import Tensor
from torch.nn.functional import kl_div, one_hot

from conf import schema
from strategies.base.client import Client
from strategies.base.plan import Plan
from strategies.families.losses import OnLogits
from task.training.batch import Batch


class FedNtdClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        classes, temperature = batch.outputs.shape[-1], self.settings.temperature
        is_wrong = one_hot(batch.labels, classes) == 0
        student, teacher = (
            (logits[is_wrong].view(-1, classes - 1) / temperature).log_softmax(1)
            for logits in (batch.outputs, batch.frozen(self.global_weights).outputs)
        )
        gap = kl_div(student, teacher, reduction="batchmean", log_target=True)
        return batch.loss + self.settings.beta * temperature**2 * gap


class FedNtd(OnLogits):
    client = FedNtdClient

    class Settings(schema.Settings):
        beta: schema.NonNegative
        """The weight of the distillation from the global model."""
        temperature: schema.Positive
        """The softmax temperature of that distillation."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        super().__init__(plan, settings)
        if plan.objective.outputs == 2:
            logging.getLogger("undrift").warning(
                "strategy=fedntd compares the wrong classes, so with two classes it is FedAvg"
            )
