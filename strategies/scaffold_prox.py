"""SCAFFOLD with FedProx's pull. The combination is ours.

client:  y <- y - lr * (g + mu * (y - x) - c_i + c);  c_i' = the mean of those g
server:  as SCAFFOLD
"""

import functools

import numpy as np
import torch

from conf import schema
from strategies.base.client import Instructions
from strategies.families.safeguard import STRENGTH, SafeguardSettings
from strategies.fedavg import FedAvg
from strategies.scaffold import Scaffold, ScaffoldClient
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.stepping import Step
from task.training.trainer import Trained


class ScaffoldProxClient(ScaffoldClient):
    def correction(self, instructions: Instructions) -> Correction:
        drift = instructions["variate"] - self.state.get("variate", 0)
        self.offset = instructions.get(STRENGTH, 1) * drift
        self._totals: dict[bool, torch.Tensor] = {}
        return Correction(step=functools.partial(self._step, True))

    def without_offset(self) -> Correction:
        return Correction(step=functools.partial(self._step, False))

    def _step(self, has_offset: bool, step: Step) -> None:
        if step.number == 1:
            self._constant = step.tensor(has_offset * self.offset) - self.settings.mu * step.weights
            self._totals[has_offset] = torch.zeros_like(step.weights, dtype=torch.float64)
        self._totals[has_offset] += (gradient := step.gradient())
        step.descend(gradient.add_(step.weights, alpha=self.settings.mu).add_(self._constant))

    def variate_change(self, start: Weights, trained: Trained, server: np.ndarray) -> np.ndarray:
        mean = (self._totals[not self.withdrew] / trained.steps).float().cpu().numpy()
        return mean - self.state.get("variate", 0)


class ScaffoldProx(Scaffold):
    client = ScaffoldProxClient
    remedies = FedAvg.remedies

    class Settings(SafeguardSettings):
        mu: schema.NonNegative
        """The strength of FedProx's pull: the loss gains `mu / 2` times the squared distance from
        the global model."""
