"""What a client works with for one message: its rows, its trainer and its stored state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.common import NDArrays, Scalar
from torch import Tensor

from conf.errors import BadInputError
from conf.schema import Config
from strategies.base.replies import Role
from strategies.privacy.noise_source import NoiseSource
from strategies.transport.state_store import StateStore
from task.adaptation import Adaptation
from task.data.examples import Examples
from task.files import State
from task.models.groups import Group, Groups
from task.models.weights import Weights
from task.training.batch import Batch
from task.training.sgd import Correction
from task.training.trainer import Trained, Trainer, Turn

Instructions = Mapping[str, Any]
"""What the strategy's `instructions` gave, and the `round`."""
Loss = Callable[[Batch], Tensor]
Fitted = tuple[NDArrays, int, dict[str, Scalar]]


@dataclass
class ClientContext:
    client: int
    config: Config
    roles: Mapping[str, Role]
    trainer: Trainer
    groups: Groups
    examples: Examples
    store: StateStore
    fit: Callable[[Any, NDArrays, dict[str, Scalar]], Fitted]
    """The runtime's function that takes a `Client` through a round."""
    held_out: Mapping[str, Examples] = field(default_factory=dict)
    """Its own `val` and `test` examples."""
    runtime_state: State = field(default_factory=dict)
    """Kept groups and the parts' memory, which are stored beside the algorithm's state."""
    start: Weights | None = None
    has_later_hooks: bool = True
    """Whether any of the algorithm's own code may still run once training returns."""
    noise_source: NoiseSource | None = None
    """Under record-level privacy, the source of its noise."""

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def is_noised(self) -> bool:
        """Whether it may learn of its rows only through DP-SGD's steps."""
        return self.config.egress.updates == "noised"

    def train(
        self,
        start: Weights,
        turn: Turn,
        correction: Correction,
        loss: Loss | None,
        frozen: str | None,
        epochs: int | None,
    ) -> Trained:
        trainer, still, local = self.trainer, self.groups.frozen, self.trainer.local
        if frozen:
            still = Group(trainer.layout, still.names | Group.named(trainer.layout, frozen).names)
        if epochs:
            local = local.model_copy(update={"epochs": epochs, "steps": None})
        given = start, self.examples, turn, correction, local
        if not self.is_noised:
            return trainer.train(
                *given, loss=loss, frozen=still, has_later_hooks=self.has_later_hooks
            )
        assert self.noise_source
        private = self.noise_source.training(local, len(self.examples), turn)
        return trainer.train_privately(*given, private, still)

    def fine_tune(
        self, start: Weights, turn: Turn, correction: Correction, loss: Loss | None, share: float
    ) -> Weights:
        """Train every weight for `personal.epochs`, at this share of the rate."""
        trainer, personal = self.trainer, self.config.personal
        rate = share * (personal.lr or trainer.local.lr)
        changes = {"epochs": personal.epochs, "steps": None, "schedule": "constant", "lr": rate}
        local = trainer.local.model_copy(update=changes)
        return trainer.train(start, self.examples, turn, correction, local, loss=loss).weights

    def adapt(
        self, start: Weights, attempt: Callable[[float], Weights]
    ) -> tuple[Weights, Adaptation | None]:
        """Return the adapted weights and, under `personal.checked`, what was tried."""
        if self.noise_source:  # in a run; `undrift personalize` sends nothing
            raise BadInputError("privacy.unit=record does not cover adapting")
        trainer, self.start = self.trainer, self.start or start
        if not self.config.personal.checked:
            return attempt(1), None
        # A few unlucky rows must not send a client back to weights that nobody has trained.
        is_untrained = start.trainable is trainer.initial.trainable or (
            self.lacks_kept and self.groups.kept.size()
        )
        no_rows = self.examples.select(np.arange(0))
        validation = no_rows if is_untrained else self.held_out.get("val", no_rows)
        adaptation = Adaptation(trainer, start, attempt, self.examples, validation)
        return adaptation.weights, adaptation

    def with_kept(self, weights: Weights) -> Weights:
        """Return `weights` with the values that this client has kept."""
        own = {f: self.runtime_state.get(f"kept.{f}") for f in Weights._fields}
        return weights._replace(
            **{
                field: self.groups.kept.put(getattr(weights, field), values, field)
                for field, values in own.items()
                if values is not None and self.groups.kept.size(field)
            }
        )

    def keep(self, weights: Weights) -> None:
        for name, vector in weights._asdict().items():
            if self.groups.kept.size(name):
                self.runtime_state[f"kept.{name}"] = self.groups.kept.take(vector, name)

    @property
    def lacks_kept(self) -> bool:
        """Whether it should have values of its own, and has never trained them."""
        return bool(self.groups.kept) and not any(k.startswith("kept.") for k in self.runtime_state)
