"""FedProx (Li et al., 2020): FedAvg with the penalty (mu / 2) * |y - x|².

client:  y <- y - lr * (g + mu * (y - x))
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from flwr.common import Scalar
from pydantic import Field

from conf import schema
from conf.errors import BadInputError
from strategies.base.client import Instructions
from strategies.base.replies import Reply, mean_statistic
from strategies.fedavg import FedAvg, FedAvgClient
from task.training.sgd import Correction

FALLS_TO_RELAX = 5
_UNUSED = {
    "constant": ("mu_start", "mu_step", "ramp_rounds"),
    "rising": ("mu_step",),
    "adaptive": ("mu", "ramp_rounds"),
}


class FedProxClient(FedAvgClient):
    only_trains = True

    def correction(self, instructions: Instructions) -> Correction:
        return Correction(pull=instructions["proximal_mu"])


class FedProx(FedAvg):
    client = FedProxClient
    is_linear = True

    class Settings(schema.Settings):
        mu: schema.NonNegative
        """The strength of FedProx's pull: the loss gains `mu / 2` times the squared distance from
        the global model."""
        schedule: Literal["constant", "rising", "adaptive"] = "constant"
        """How mu changes between rounds. `rising` goes in a line from `mu_start` to `mu`;
        `adaptive` starts at `mu_start` and follows the training loss."""
        mu_start: schema.NonNegative = 0.0
        """The first mu of the `rising` and `adaptive` schedules."""
        mu_step: schema.Positive = 0.1
        """Under `adaptive`, mu goes up by this when the training loss rises, and down after five
        falls in a row."""
        ramp_rounds: Annotated[int, Field(ge=0)] = 0
        """Under `rising`, the round that reaches `mu`."""

        def without_effect(self) -> dict[str, str]:
            why = f"with strategy.schedule={self.schedule}"
            return {f"strategy.{key}": why for key in _UNUSED[self.schedule]}

        @classmethod
        def comparable(cls, block: dict[str, Any]) -> dict[str, Any]:
            unused = (
                ("schedule", *_UNUSED["constant"]) if block.get("schedule") == "constant" else ()
            )
            return {key: value for key, value in block.items() if key not in unused}

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        if _schedule(settings) == "adaptive" and not config.egress.sums:
            raise BadInputError("an adaptive mu follows the loss, which a private run withholds")

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        return {"proximal_mu": self._mu(server_round)}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        if _schedule(self.settings) != "constant":
            self.notes["mu"] = self._mu(self.round)
        if _schedule(self.settings) == "adaptive":
            loss = mean_statistic(replies, "loss")
            last = self.state.get("loss", loss)
            falls = self.state.get("falls", 0) + 1 if loss < last else 0
            change = (loss > last) - (falls == FALLS_TO_RELAX)
            mu = max(0.0, self._mu(self.round) + change * self.settings.mu_step)
            self.state |= {"mu": mu, "loss": loss, "falls": falls % FALLS_TO_RELAX}
        return super().aggregate(replies)

    def _mu(self, server_round: int) -> float:
        settings = self.settings
        if _schedule(settings) == "adaptive":
            return float(self.state.get("mu", settings.mu_start))
        if _schedule(settings) == "rising" and server_round < settings.ramp_rounds:
            done = (server_round - 1) / (settings.ramp_rounds - 1)
            return float(settings.mu_start + done * (settings.mu - settings.mu_start))
        return float(settings.mu)


def _schedule(settings: Any) -> str:
    return getattr(settings, "schedule", "constant")  # a subclass may bring its own Settings
