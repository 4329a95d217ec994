"""What the runtime lends a client for one message."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from conf.schema import Config
from strategies.base.replies import Role
from strategies.parts.assembly import assemble
from strategies.parts.chain import Chain
from strategies.privacy.noise_source import NoiseSource
from strategies.transport.state_store import StateStore
from task.data.examples import Examples
from task.files import State
from task.models.groups import Groups
from task.models.weights import Weights
from task.training.trainer import Trainer

Instructions = Mapping[str, Any]
"""What the strategy's `instructions` gave, and the `round`."""


@dataclass
class ClientContext:
    client: int
    config: Config
    roles: Mapping[str, Role]
    trainer: Trainer
    groups: Groups
    chain: Chain
    examples: Examples
    store: StateStore
    held_out: Mapping[str, Examples] = field(default_factory=dict)
    """Its own `val` and `test` examples."""
    is_silent: bool = False
    """Whether privacy forbids it to send scores."""
    runtime_state: State = field(default_factory=dict)
    """Kept groups and the parts' memory, which are stored beside the algorithm's state."""
    start: Weights | None = None
    has_later_hooks: bool = True
    """Whether any of the algorithm's own code may still run once training returns."""
    noise_source: NoiseSource | None = None
    """Under record-level privacy, the source of its noise."""

    @classmethod
    def of(
        cls,
        client: int,
        config: Config,
        roles: Mapping[str, Role],
        trainer: Trainer,
        groups: Groups,
        examples: Examples,
        store: StateStore,
    ) -> Self:
        chain = assemble(config, roles, groups, trainer.initial)
        return cls(client, config, roles, trainer, groups, chain, examples, store)

    @property
    def seed(self) -> int:
        return self.config.seed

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
