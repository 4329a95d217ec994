"""Subspace-SCAFFOLD (arXiv 2604.25467): SCAFFOLD inside a random subspace P, new in each round.

client:  u <- u - lr * (P g(x + Pᵀu) - P c_i + P c);  d = -P c - u / reach;  c_i <- c_i + Pᵀd
server:  x <- x + Pᵀ sum of cohort_share * u;  c <- c + Pᵀ sum of population_share * d

What lies outside the subspace, in x, c and c_i, is kept. The refresh of the variates, sampling
and the form for each layer are ours.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from flwr.common import Scalar

from strategies.base.client import Instructions
from strategies.base.replies import Reply, Role, weighted_mean
from strategies.families.subspace import Subspace, SubspaceClient
from strategies.scaffold import variate_step
from task.files import Arrays, State
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained


class SsfClient(SubspaceClient):
    def correction(self, instructions: Instructions) -> Correction:
        self._space = self.projector(self.turn.round)
        self.state.setdefault("variate", np.zeros_like(self.state["model"]))
        self._offset = instructions["variate"] - self._space.down(self.state["variate"])
        return Correction(step=functools.partial(self._space.descend, self._offset))

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        update = self._space.down(trained.update)
        change = update / -trained.reach - instructions["variate"]
        self.state["variate"] = self.state["variate"] + self._space.up(change)
        if self.context.config.is_robust:  # measured from the server's variate, as in SCAFFOLD
            change -= self._offset
        return {"update": update, "variate_change": change}


class Ssf(Subspace):
    client = SsfClient
    is_linear = True
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE, "variate_change": Role.VARIATE}

    def initial_state(self) -> State:
        return {"variate": np.zeros_like(self.weights.trainable)}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        return {"variate": self.projector(server_round).down(self.state["variate"])}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        change = self.projector(self.round).up(variate_step(replies))
        self.state["variate"] = self.state["variate"] + change
        return self.backfill(weighted_mean(replies, "update"))
