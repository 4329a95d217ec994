"""FedSAM (Qu et al., 2022; Caldarola et al., 2022): clients look for flat minima.

client:  y <- y - lr * (the same batch's gradient at y + rho * g / |g|)
server:  as FedAvg
"""

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.fedavg import FedAvg
from task.training.sgd import Correction
from task.training.stepping import Step


class FedSamClient(Client):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction(step=self._step)

    def _step(self, step: Step) -> None:
        gradient = step.gradient()
        worst = step.weights + self.settings.rho * gradient / gradient.norm().clamp(min=1e-12)
        step.descend(step.gradient(worst))


class FedSam(FedAvg):
    client = FedSamClient

    class Settings(schema.Settings):
        rho: schema.NonNegative
        """How far uphill from the weights a step takes its gradient."""
