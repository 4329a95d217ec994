"""What a client asks of the trainer, and what it gets back."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conf.schema import Local
from task.data.examples import Examples
from task.models.groups import Group
from task.models.weights import Weights
from task.seeds import stream
from task.training import schedule
from task.training.batch import Loss
from task.training.sgd import Correction, Rule


@dataclass(frozen=True)
class Turn:
    """One client's turn in one round, which keys its random streams."""

    seed: int
    round: int
    client: int
    work: float = 1.0
    """The share of its steps that the client takes."""

    def stream(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose, self.round, self.client)


@dataclass(frozen=True)
class Trained:
    """What `Client.train` returns."""

    weights: Weights
    """After training."""
    update: np.ndarray
    """The change in the trainable weights."""
    loss: float
    """The mean loss over the examples seen, without any correction."""
    examples: int
    """How many it trained on, repeats included."""
    steps: int
    """How many it took."""
    reach: float
    """How far these steps move along a constant unit gradient: steps * rate for plain SGD."""


@dataclass(frozen=True)
class Request:
    start: Weights
    examples: Examples
    turn: Turn
    correction: Correction
    local: Local
    loss: Loss | None
    frozen: Group | None

    @functools.cached_property
    def rule(self) -> Rule:
        rate = schedule.learning_rate(self.local, self.turn.round)
        return Rule(rate, self.local.momentum, self.local.weight_decay + self.correction.pull)

    @functools.cached_property
    def steps(self) -> int:
        return schedule.step_count(self.local, len(self.examples), self.turn.work)

    def batches(self) -> Iterator[np.ndarray]:
        """Yield each step's rows."""
        rows = schedule.step_rows(self.local, len(self.examples), self.turn.stream("batches"))
        return itertools.islice(rows, self.steps)

    def trained(self, end: Weights, total_loss: float, seen: int) -> Trained:
        update, reach = end.trainable - self.start.trainable, self.rule.reach(self.steps)
        return Trained(end, update, total_loss / seen, seen, self.steps, reach)
