"""FedAMP (Huang et al., 2021): each client is pulled towards its own mix of similar clients.

server:  e_ij = a * exp(-|w_i - w_j|² / sigma) / sigma;  u_i = w_i + sum of e_ij * (w_j - w_i)
client:  from u_i, minimises its loss + strength / (2 a) * |w - u_i|²

The e_ij are scaled down to a sum of 1/2 at most. A client's first w_i is the last cohort's mean.
The w_i lie on the server's disk, and are read one at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from conf import schema
from strategies.base.client import Instructions
from strategies.base.plan import Plan
from strategies.base.replies import Reply
from strategies.base.strategy import Strategy
from strategies.families.clustered import trained_floats
from strategies.local import KeepingClient
from strategies.transport.state_store import StateStore
from task.files import Arrays, State
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained
from task.vectors import square, weighted_sum

LEAST_SIGMA = 1e-12


def attention(squares: np.ndarray, scale: float, sigma: float | None) -> np.ndarray:
    """Return the weight of each other client, from its squared distance."""
    sigma = sigma or max(float(np.median(squares)), LEAST_SIGMA)
    weights: np.ndarray = scale * np.exp(-squares / sigma) / sigma
    return weights / max(1.0, 2 * float(weights.sum()))


class FedAmpClient(KeepingClient):
    def correction(self, instructions: Instructions) -> Correction:
        return Correction(pull=self.settings.strength / self.settings.attention)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        self.keep(trained.weights)
        return {"update": trained.update}


class FedAmp(Strategy):
    client = FedAmpClient
    has_global_model = False
    weighs_equally = True
    refuses: ClassVar[Mapping[str, str]] = {
        "server_opt": "its server takes no step along a mean update"
    }

    class Settings(schema.Settings):
        attention: schema.Positive
        """The paper's alpha, which scales the weight of other clients' models in a client's mix."""
        sigma: schema.Positive | None
        """The squared distance over which another client's weight in the mix falls off. With null
        it is the median squared distance to the others."""
        strength: schema.NonNegative
        """The paper's lambda. A client is pulled towards its mix by `strength / attention`."""

    def __init__(self, plan: Plan, settings: Any) -> None:
        super().__init__(plan, settings)
        self._sent: dict[int, np.ndarray] = {}
        """This round's mixes, each of which took a pass over every client's model."""

    def initial_state(self) -> State:
        return {"stored": {}}

    def download(self, server_round: int, client: int) -> Arrays:
        mix = self._mix(client)
        if server_round == self.round:  # and not an evaluation, which is of the next
            self._sent[client] = mix
        return self.weights.with_floats(mix).sections()

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        models = [trained_floats(reply, self._sent.pop(reply.client)) for reply in replies]
        self._sent.clear()
        for reply, model in zip(replies, models, strict=True):
            store, key = self._store(reply.client), str(reply.client)
            store.prune(accepted=self.state["stored"].get(key, 0), before=self.round)
            store.save(self.round, {"model": model})
            self.state["stored"][key] = self.round
        mean = weighted_sum(models, [reply.cohort_share for reply in replies])
        return mean[: self.size("update")] - self.weights.trainable

    def _mix(self, client: int) -> np.ndarray:
        if str(client) not in self.state["stored"]:
            return self.weights.floats()
        others = sorted(int(key) for key in self.state["stored"] if key != str(client))
        [own], size = self._models([client]), self.size("update")
        if not others:
            return own
        squares = np.array([square(model[:size] - own[:size]) for model in self._models(others)])
        weights = attention(squares, self.settings.attention, self.settings.sigma)
        mix = weighted_sum(self._models([client, *others]), [1 - weights.sum(), *weights])
        return mix.astype(np.float32)

    def _models(self, clients: Sequence[int]) -> Iterator[np.ndarray]:
        return (self._store(c).load(self.state["stored"][str(c)])["model"] for c in clients)

    def _store(self, client: int) -> StateStore:
        return StateStore(Path(str(self.plan.config.out), "server", str(client)))
