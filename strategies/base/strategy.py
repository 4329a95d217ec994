"""The server half of every algorithm."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flwr.common import Scalar

from conf import schema
from strategies.base.client import Client
from strategies.base.plan import Plan
from strategies.base.rare_hooks import RareHooks
from strategies.base.replies import Reply, Role
from strategies.queries.answers import Ask
from strategies.runtime.coordinator import Coordinator
from strategies.runtime.strategy_runtime import StrategyRuntime
from task.files import Arrays, State


class Strategy(RareHooks, StrategyRuntime):
    """In a round: `instructions` and `download` go out, and the replies come to `aggregate`."""

    client: ClassVar[type[Client]] = Client
    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """The keys below `strategy.`, with their types and ranges."""
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE}
    """The sections of a client's report. The model's buffers are added for it."""
    parameter_groups: ClassVar[Mapping[str, str]] = {}
    """Which groups are `kept` at the client or `frozen`. The rest are `shared`."""
    has_global_model: ClassVar[bool] = True
    weighs_equally: ClassVar[bool] = False
    """Whether shares count clients instead of examples."""
    needs_sgd: ClassVar[bool] = False
    """Whether its mathematics holds only for SGD's steps."""
    is_linear: ClassVar[bool] = False
    """Whether `aggregate` reads replies only through sums weighted by their shares.

    Then one pooled reply can stand for a cohort, as robust rules and privacy need.
    """

    def __init_subclass__(cls) -> None:
        nearest = next(vars(c) for c in cls.__mro__ if {"aggregate", "is_linear"} & vars(c).keys())
        if "is_linear" not in nearest:
            cls.is_linear = False  # a parent's promise says nothing of new code

    def __init__(self, plan: Plan, settings: Any) -> None:
        self.plan, self.settings = plan, settings
        self.weights = plan.initial
        self.round = 0
        self.notes: dict[str, Any] = {}
        """Figures for the round's line of metrics.jsonl."""
        self.coordinator = Coordinator(self)
        self.state = self.initial_state()

    def initial_state(self) -> State:
        """Return the arrays, `Weights` and scalars that `self.state` starts with."""
        return {}

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        """Return the scalars and arrays that every client of the round gets."""
        return {}

    def download(self, server_round: int, client: int) -> Arrays | None:
        """Return what `client`, who may be new, gets in place of the global weights."""
        return None

    @abstractmethod
    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        """Return the step for the trainable weights, and update `self.state`."""

    def before_rounds(self, ask: Ask) -> None:
        """Query the clients once, and change `self.weights` or `self.state`."""

    def between_rounds(self, ask: Ask) -> None:
        """The same after each round's step, before the model is scored."""

    def after_rounds(self, ask: Ask) -> None:
        """The same for the final model alone: a resumed run goes on from before this."""
