"""FedPA (Al-Shedivat et al., 2021): clients precondition their update by their local posterior.

client:  a sample is the mean of an epoch's iterates, or of half a shorter round's; sends
         inverse(S) (mean sample - x), where
         S = r I + (1 - r) cov(samples) and r = 1 / (1 + (samples - 1) * shrinkage)
server:  as FedAvg, which the first `warmup` rounds are in full
"""

import logging
import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from conf import schema
from strategies.base.client import Instructions
from strategies.base.plan import Plan
from strategies.fedavg import FedAvg, FedAvgClient
from task.files import Arrays
from task.models.weights import Weights
from task.training.schedule import epoch_steps, step_count
from task.training.sgd import Correction
from task.training.stepping import EpochMeans
from task.training.trainer import Trained


def precondition(samples: np.ndarray, start: np.ndarray, shrinkage: float) -> np.ndarray:
    """Solve by Woodbury's identity, in a system as small as the number of samples."""
    mean = samples.mean(0)
    centred, gap = samples - mean, mean - start
    small = np.eye(len(samples)) + shrinkage * np.einsum("id,jd", centred, centred)
    weights = np.linalg.solve(small, np.einsum("id,d", centred, gap))
    solved: np.ndarray = gap - shrinkage * np.einsum("i,id", weights, centred)
    return solved * (1 + (len(samples) - 1) * shrinkage)


class FedPaClient(FedAvgClient):
    def correction(self, instructions: Instructions) -> Correction:
        local, rows = self.context.trainer.local, len(self.context.examples)
        steps, length = step_count(local, rows, self.turn.work), epoch_steps(local, rows)
        # One sample has no covariance, and so would precondition nothing.
        self._samples = EpochMeans(length if steps > length else math.ceil(steps / 2))
        return Correction(step=self._samples if self.turn.round > self.settings.warmup else None)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        if self.turn.round <= self.settings.warmup or not np.isfinite(trained.update).all():
            return {"update": trained.update}
        update = precondition(self._samples.means(), start.trainable, self.settings.shrinkage)
        return {"update": update.astype(np.float32)}


class FedPa(FedAvg):
    client = FedPaClient
    needs_sgd = True

    class Settings(schema.Settings):
        shrinkage: schema.NonNegative
        """The paper's rho: how much the covariance of a client's samples counts against the
        identity matrix. With 0 nothing is preconditioned."""
        warmup: Annotated[int, Field(ge=0)]
        """The number of first rounds that are plain FedAvg."""

    def __init__(self, plan: Plan, settings: Any) -> None:
        super().__init__(plan, settings)
        log, config = logging.getLogger("undrift"), plan.config
        if 0 < config.rounds <= settings.warmup:
            log.warning(
                "All %d rounds lie in strategy.warmup, where FedPA is FedAvg", config.rounds
            )
        elif all(step_count(config.local, plan.rows[client]) == 1 for client in plan.active):
            log.warning(
                "With one step a round, FedPA has nothing to precondition by, and is FedAvg"
            )
