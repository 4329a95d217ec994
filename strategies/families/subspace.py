"""What SSF and FedSub share: a client that holds an earlier model gets only the steps since."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from strategies.base.client import Client, Instructions
from strategies.base.plan import Plan
from strategies.base.strategy import Strategy
from strategies.families.projectors import Projector, SubspaceSettings
from task.files import Arrays
from task.models.weights import Weights


class SubspaceClient(Client):
    def projector(self, server_round: int) -> Projector:
        shapes = self.context.trainer.layout.shapes
        return Projector(self.settings, shapes, self.context.seed, server_round)

    def starting_weights(self, instructions: Instructions) -> Weights:
        if (model := self.received.get("trainable")) is None:
            model = self.state["model"]
            for past in range(self.state["round"], self.turn.round):
                model = model + self.projector(past).up(self.received[f"step {past}"])
        self.last_round = self.state.get("round")
        self.state |= {"model": model, "round": self.turn.round}
        return Weights.from_sections(self.received | {"trainable": model})


class Subspace(Strategy):
    needs_sgd = True
    Settings = SubspaceSettings
    refuses: ClassVar[Mapping[str, str]] = {
        "server_opt": "its step would leave the subspace, and clients could not follow it",
        "codec": "what compression leaves over belongs to a subspace that the next round drops",
    }

    def __init__(self, plan: Plan, settings: SubspaceSettings) -> None:
        super().__init__(plan, settings)
        self._size = self.projector(1).size
        self._window = (len(self.weights.trainable) - 1) // self._size
        """How many steps are still shorter than the model."""

    def projector(self, server_round: int) -> Projector:
        shapes = self.plan.trainer.layout.shapes
        return Projector(self.settings, shapes, self.plan.seed, server_round)

    def size(self, section: str) -> int:
        return self._size

    def download(self, server_round: int, client: int) -> Arrays | None:
        held = self.versions.get(client)
        if held is None or server_round - held > self._window or self.coordinator.final:
            return None
        others = {name: v for name, v in self.weights.sections().items() if name != "trainable"}
        names = [f"step {past}" for past in range(held, server_round)]
        return others | {name: self.state[name] for name in names}

    def backfill(self, mean: np.ndarray) -> np.ndarray:
        """Return the step in the whole space, and remember it for the clients that will ask."""
        self.state[f"step {self.round}"] = step = mean.astype(np.float32)
        wanted = {f"step {past}" for past in self.rounds_to_keep()}
        self.state = {k: v for k, v in self.state.items() if k in wanted or "step " not in k}
        return self.projector(self.round).up(step)

    def rounds_to_keep(self) -> set[int]:
        oldest = max(min(self.versions.values()), self.round + 1 - self._window)
        return set(range(oldest, self.round + 1))
