"""FedSub (arXiv 2509.05213): a dual variable that lives in the subspace alone.

client:  B <- B - lr * (P g(x + PᵀB) + L_i);  afterwards L_i <- P' Pᵀ (L_i + (B - mean B) / reach)
server:  x <- x + Pᵀ mean B

Whatever lies outside the next subspace P' is lost, which is all that sets it apart from SSF.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from conf.errors import BadInputError
from strategies.base.client import Instructions
from strategies.base.plan import Plan
from strategies.base.replies import Reply, weighted_mean
from strategies.families.projectors import SubspaceSettings
from strategies.families.subspace import Subspace, SubspaceClient
from task.files import Arrays
from task.models.weights import Weights
from task.training.schedule import step_count
from task.training.sgd import Correction
from task.training.trainer import Trained

_UNBALANCED = "the duals sum to zero only around the exact mean"


class FedSubClient(SubspaceClient):
    def correction(self, instructions: Instructions) -> Correction:
        self._space = self.projector(last := self.last_round or self.turn.round)
        dual = np.zeros(self._space.size, np.float32)
        if self.last_round:
            dual = self.state["dual"] - self.received[f"step {last}"] / self.state["reach"]
        for later in range(last + 1, self.turn.round + 1):
            whole, self._space = self._space.up(dual), self.projector(later)
            dual = self._space.down(whole)
        self.state["dual"] = dual
        return Correction(step=functools.partial(self._space.descend, dual))

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        update = self._space.down(trained.update)
        # The mean's part follows in the next round, when the client learns it.
        self.state |= {"dual": self.state["dual"] + update / trained.reach, "reach": trained.reach}
        return {"update": update}


class FedSub(Subspace):
    client = FedSubClient
    is_linear = needs_everyone = weighs_equally = True
    refuses: ClassVar[Mapping[str, str]] = {
        **Subspace.refuses,
        **dict.fromkeys(("aggregator", "privacy.noise"), _UNBALANCED),
    }

    def __init__(self, plan: Plan, settings: SubspaceSettings) -> None:
        super().__init__(plan, settings)
        if len({step_count(plan.config.local, plan.rows[c]) for c in plan.active}) > 1:
            raise BadInputError(
                "strategy=fedsub needs every client to take as many steps; set local.steps"
            )

    def download(self, server_round: int, client: int) -> Arrays | None:
        if client not in self.versions:
            return None
        sections, name = super().download(server_round, client), f"step {self.versions[client]}"
        return (sections or self.weights.sections()) | {name: self.state[name]}

    def rounds_to_keep(self) -> set[int]:
        return super().rounds_to_keep() | set(self.versions.values())

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        return self.backfill(weighted_mean(replies, "update"))
