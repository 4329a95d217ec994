"""FedNova (Wang et al., 2020): clients that take more steps do not count for more.

client:  sends (y - x) / a, where a is the sum of its gradients' coefficients in y - x
server:  x <- x + tau * sum of cohort_share * (y - x) / a;  tau = sum of cohort_share * a

With a pull, tau is made of the coefficients that there would be without it.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from conf import schema
from strategies.base.client import Client, Instructions
from strategies.base.replies import Reply, Role, mean_statistic, weighted_mean
from strategies.base.strategy import Strategy
from strategies.parts.round_metrics import UPDATE_SCALE
from strategies.transport.wire import MalformedError
from task.files import Arrays
from task.models.weights import Weights
from task.training.schedule import learning_rate
from task.training.sgd import Correction, Rule
from task.training.trainer import Trained


class FedNovaClient(Client):
    only_trains = True

    def correction(self, instructions: Instructions) -> Correction:
        return Correction(pull=self.settings.mu)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        local = self.context.trainer.local
        rule = Rule(learning_rate(local, self.turn.round), local.momentum, self.settings.mu)
        moved = -float(rule.idle_powers(trained.steps)[-1, 0, 2])
        return {
            "update": trained.update * (rule.rate / moved),
            "steps": np.array(trained.reach / rule.rate),
            UPDATE_SCALE: np.array(moved / rule.rate),
        }


class FedNova(Strategy):
    client = FedNovaClient
    needs_sgd = is_linear = True
    sends: ClassVar[Mapping[str, Role]] = {
        "update": Role.UPDATE,
        "steps": Role.STATISTIC,
        UPDATE_SCALE: Role.STATISTIC,
    }

    class Settings(schema.Settings):
        mu: schema.NonNegative
        """The strength of FedProx's pull: the loss gains `mu / 2` times the squared distance from
        the global model."""

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        if sections["steps"] <= 0:
            raise MalformedError("claims to have taken no steps")

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return mean_statistic(replies, "steps") * weighted_mean(replies, "update")
