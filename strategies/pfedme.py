"""pFedMe (Dinh et al., 2020): each client's model t is the proximal point of its copy w.

client, on each batch:  several times t <- t - inner_lr * (g(t) + strength * (t - w))
                        then w <- w - lr * strength * (w - t)
server:  x <- x + beta * mean (w - x)
"""

from collections.abc import Sequence

import numpy as np

from conf import schema
from strategies.base.client import Instructions
from strategies.base.replies import Reply
from strategies.fedavg import FedAvg
from strategies.local import KeepingClient
from task.files import Arrays
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.stepping import Step
from task.training.trainer import Trained


class PFedMeClient(KeepingClient):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction(step=self._step)

    def _step(self, step: Step) -> None:
        settings = self.settings
        if step.number == 1:
            self._own = step.weights.clone()
        for _ in range(settings.inner_steps):
            pull = settings.strength * (self._own - step.weights)
            self._own.sub_(step.gradient(self._own).add_(pull), alpha=settings.inner_lr)
        step.descend(settings.strength * (step.weights - self._own))

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        self.keep(trained.weights._replace(trainable=self._own.cpu().numpy()))
        return {"update": trained.update}

    def _attempt(self, start: Weights, correction: Correction | None, share: float) -> Weights:
        copy = super()._attempt(start, correction, share)
        return copy._replace(trainable=self._own.cpu().numpy())


class PFedMe(FedAvg):
    client = PFedMeClient
    needs_sgd = is_linear = weighs_equally = True

    class Settings(schema.Settings):
        strength: schema.Positive
        """The paper's lambda: the pull between a client's own model and its copy of the global
        one."""
        inner_steps: schema.Count
        """Gradient steps on the client's own model for each batch."""
        inner_lr: schema.Positive
        """The learning rate of those steps."""
        beta: schema.Positive
        """The server's learning rate, which multiplies the mean update."""

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return float(self.settings.beta) * super().aggregate(replies)
