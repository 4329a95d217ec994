"""FedHB (Kim and Hospedales, 2023) with a Normal-Inverse-Wishart prior over clients' weights.

client:  m <- m - lr * (g(dropout(m)) + k * (m - m0));  k = w * p * (n0 + d + 1) / (n_i * V0)
server:  m0 = p * N / (N + l) * mean m
         V0 = n0 / (N + d + 2) * (1 + N e² + l m0² + N * mean(p (m - m0)² + (1 - p) m0²))

n0 = n + d + 2. The paper has w = l = 1, with which a network learns nothing; ours are 1 / d and 0.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

import numpy as np
import torch
from flwr.common import Scalar
from pydantic import Field

from conf import schema
from strategies.base.client import Instructions
from strategies.base.replies import Reply
from strategies.fedavg import FedAvg, FedAvgClient
from task.files import State
from task.predictor import Predictor
from task.seeds import stream
from task.training.sgd import Correction
from task.training.stepping import Step
from task.vectors import weighted_sum

SPIKE_WIDTH = 1e-4


class FedHbNiwClient(FedAvgClient):
    is_personal = adapts_with_correction = True

    def correction(self, instructions: Instructions) -> Correction:
        pull = instructions["precision"] / len(self.context.examples)
        return Correction(step=functools.partial(self._step, pull, self.turn.stream("columns")))

    def _step(self, pull: np.ndarray, random: np.random.Generator, step: Step) -> None:
        if step.number == 1:
            self._mean, self._pull = step.weights.clone(), step.tensor(pull)
            stiffness = step.rate * self._pull
            self._damping = torch.where(stiffness > 1, 1 / (1 + stiffness), 1)  # the implicit step
        mask = torch.ones_like(step.weights)
        for part in step.split(mask):
            if part.ndim > 1 and (lost := random.random(part.shape[1]) >= self.settings.keep).any():
                part[:, np.flatnonzero(lost)] = 0
        gradient = step.gradient(step.weights * mask).mul_(mask)
        step.descend(gradient.addcmul_(self._pull, step.weights - self._mean).mul_(self._damping))

    def needs_adapting(self, instructions: Instructions) -> bool:
        return True


class FedHbNiw(FedAvg):
    client = FedHbNiwClient
    needs_sgd = weighs_equally = True
    refuses: ClassVar[Mapping[str, str]] = {
        "server_opt": "its server takes no step along a mean update"
    }

    class Settings(schema.Settings):
        keep: schema.Share
        """The chance that a column of a weight matrix survives dropout in a step."""
        strength: schema.NonNegative
        """Scales the pull towards the prior's mean."""
        literal: bool
        """Whether to use the paper's scaling of the pull and shrinkage of the mean, with which a
        network hardly learns."""
        learn_variance: bool
        """Whether the server updates the prior's variance, or keeps the initial one."""
        draws: Annotated[int, Field(ge=0, le=100)]
        """Models drawn from the Student-t distribution for a global prediction. With 0 it uses the
        prior's mean."""

    @property
    def _counts(self) -> tuple[int, int, int]:
        """The examples n, the clients N and the weights d."""
        return sum(self.plan.rows.values()), len(self.plan.active), len(self.weights.trainable)

    def initial_state(self) -> State:
        rows, clients, size = self._counts
        variance = np.full(size, (rows + size + 2) / (clients + size + 2), np.float32)
        return {"variance": variance, "round": 0}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        (rows, _, size), settings = self._counts, self.settings
        scale = settings.strength * settings.keep / (1 if settings.literal else size)
        return {"precision": scale * (rows + 2 * size + 3) / self.state["variance"]}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        (rows, clients, size), keep = self._counts, self.settings.keep
        start, prior = self.weights.trainable, float(self.settings.literal)
        mean = keep * clients / (clients + prior) * (start + super().aggregate(replies))
        step: np.ndarray = mean - start
        if self.settings.learn_variance:
            squares = ((reply["update"] - step) ** 2 for reply in replies)
            spread = keep * weighted_sum(squares, [r.cohort_share for r in replies])
            spread += SPIKE_WIDTH**2 + (1 - keep) * mean**2
            bracket = 1 + prior * mean**2 + clients * spread
            scale = (rows + size + 2) / (clients + size + 2)
            self.state["variance"] = (scale * bracket).astype(np.float32)
        self.state["round"] = self.round
        return step

    def predictor(self) -> Predictor:
        """Return the mean, or draws from the Student-t that predicts a new client's weights."""
        rows, _, size = self._counts
        count, freedom = rows + self.settings.literal, rows + 3
        scale = np.sqrt((count + 1) / (count * freedom) * self.state["variance"])
        random, draws = stream(self.plan.seed, "student", self.state["round"]), []
        for _ in range(self.settings.draws):
            noise = random.normal(size=size) / np.sqrt(random.chisquare(freedom) / freedom)
            draws.append((self.weights.trainable + scale * noise).astype(np.float32))
        return Predictor(
            [self.weights._replace(trainable=draw) for draw in draws] or [self.weights]
        )
