"""SCAFFOLD (Karimireddy et al., 2020), weighted by sample count.

client:  y <- y - lr * (g - c_i + c)
         option 1:  c_i' = the client's gradient at x
         option 2:  c_i' = c_i - c + (x - y) / reach
server:  x as in FedAvg;  c <- c + sum of population_share * (c_i' - c_i)

For plain SGD `reach` is the paper's steps * lr. With momentum it is the distance that those
steps really cover along a unit gradient, which keeps c_i a mean of the client's gradients.

`damping` and `layers` (FedPVR; Li et al., 2023) apply only part of c - c_i. Option 2 then
subtracts only that part from the mean step, so that c_i is still a mean of gradients.
The same holds where the safeguard weakens or withdraws it.

A robust rule's errors would pile up in that sum and move the fixed point. So under one, clients
send c_i' - c, and the server's c follows the rule's estimate of the c_i' themselves.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from flwr.common import Scalar
from pydantic import Field

from conf import schema
from conf.errors import BadInputError
from strategies.base.client import Client, Instructions
from strategies.base.plan import Plan
from strategies.base.replies import Reply
from strategies.families.safeguard import (
    STRENGTH,
    WITHDREW,
    Safeguarded,
    SafeguardedClient,
    SafeguardSettings,
)
from strategies.fedavg import FedAvg
from task.files import Arrays, State
from task.models.groups import Group
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained
from task.vectors import weighted_sum


class ScaffoldClient(SafeguardedClient):
    only_trains = True

    def correction(self, instructions: Instructions) -> Correction:
        self.offset = instructions.get(STRENGTH, 1) * self._applied(instructions["variate"])
        return Correction(offset=self.offset)

    def without_offset(self) -> Correction:
        return Correction()

    def _applied(self, server: np.ndarray) -> np.ndarray:
        offset = self.settings.damping * (server - self.state.get("variate", 0))
        if not self.settings.layers:
            return offset
        layers = self.group(*self.settings.layers)
        return layers.put(np.zeros_like(offset), layers.take(offset))

    def variate_change(self, start: Weights, trained: Trained, server: np.ndarray) -> np.ndarray:
        if self.settings.option == 2:
            withheld = server - self.state.get("variate", 0) - self.offset
            return trained.update / -trained.reach - server + withheld
        gradient = self.full_gradient(start)
        return gradient - self.state.get("variate", 0)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        own, server = self.state.get("variate", 0), instructions["variate"]
        change = self.variate_change(start, trained, server)
        self._base = own
        if self.context.config.is_robust:
            self._base, change = server, own + change - server
        return {
            "update": trained.update,
            "variate_change": change,
            WITHDREW: np.array(self.withdrew),
        }

    def settle(self, received: Arrays) -> None:
        self.state["variate"] = self._base + received["variate_change"]


class Scaffold(Safeguarded, FedAvg):
    client: ClassVar[type[Client]] = ScaffoldClient
    needs_sgd = is_linear = True
    remedies: ClassVar[Sequence[str]] = (
        *FedAvg.remedies,
        "set strategy.damping=0.5",
        "set strategy.layers=head",
    )

    class Settings(SafeguardSettings):
        option: Literal[1, 2]
        """How a client finds its new control variate. 1 takes an extra pass for the gradient at the
        global model; 2 reuses the local steps."""
        damping: Annotated[float, Field(ge=0, le=1)] = 1.0
        """The share of the correction that is applied. 1 is the paper's."""
        layers: schema.Titles | None = None
        """The parameter groups that are corrected, such as `head`; the rest train as in FedAvg.
        With null, all are."""

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        if config.egress.updates == "noised" and getattr(settings, "option", 2) == 1:
            raise BadInputError(
                "strategy.option=1 cannot go with privacy.unit=record: its variate is an exact "
                "gradient; use strategy.option=2"
            )

    def __init__(self, plan: Plan, settings: Any) -> None:
        super().__init__(plan, settings)
        layers = getattr(settings, "layers", None)
        if layers and not Group.named(plan.trainer.layout, *layers).size():
            raise BadInputError(f"strategy.layers={','.join(layers)} has no trainable weights")

    def initial_state(self) -> State:
        return {"variate": np.zeros_like(self.weights.trainable)}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        return {"variate": self.state["variate"], **self.strength()}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        self.state["variate"] = (self.state["variate"] + variate_step(replies)).astype(np.float32)
        self.heed_withdrawals()
        return super().aggregate(replies)


def variate_step(replies: Sequence[Reply]) -> np.ndarray:
    """Shares of everyone, not of the cohort: c stays the weighted sum of all the c_i."""
    changes = (reply["variate_change"] for reply in replies)
    return weighted_sum(changes, [reply.population_share for reply in replies])
