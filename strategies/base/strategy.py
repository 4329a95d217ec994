"""The server half of every algorithm."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flwr.server.strategy
import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager

from conf import schema
from strategies.base.client import Client
from strategies.base.coordination import Coordination
from strategies.base.plan import Plan
from strategies.base.replies import Reply, Role, weighted_mean
from strategies.queries.base import Ask
from strategies.transport.flower import ClientProxy
from task.cells import Table
from task.files import Arrays, State
from task.models.weights import Weights
from task.predictor import Predictor


class Strategy(flwr.server.strategy.Strategy):
    """The server's half of an algorithm, and a Flower `Strategy`.

    In a round, `instructions` and `download` go to the `cohort`, and the replies come to
    `aggregate`, which is the only method that you must write. `FedAvg` has that too, and is the
    usual base class.
    """

    # What the algorithm is.

    client: ClassVar[type[Client]] = Client
    """The class of the client's half."""
    Settings: ClassVar[type[schema.Settings]] = schema.Settings
    """A pydantic model of the keys below `strategy.`, with their types and ranges."""
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE}
    """The name and role of each section of a report. The model's buffers are added for you."""
    parameter_groups: ClassVar[Mapping[str, str]] = {}
    """Which groups are `kept` at the client or `frozen`. The rest are `shared`.

    A group is `head`, `body`, `norm`, `buffers`, or a pattern of names such as `*.bias`. Where
    groups overlap, the later one decides. Hooks still see vectors of the whole model.
    """
    has_global_model: ClassVar[bool] = True
    """False if only the clients have usable models."""
    weighs_equally: ClassVar[bool] = False
    """True makes a reply's shares count clients, and not examples."""
    trains_clients: ClassVar[bool] = True
    """False makes a round the queries of `between_rounds` alone, which notes `train_loss`."""

    # What it can go with.

    is_linear: ClassVar[bool] = False
    """Promises that `aggregate` uses replies only in sums weighted by their shares.

    One pooled reply can then stand for a cohort, as robust rules and privacy need. A class that
    overrides `aggregate` must make the promise again.
    """
    needs_sgd: ClassVar[bool] = False
    """True refuses any other `local.optimizer`."""
    needs_everyone: ClassVar[bool] = False
    """True refuses `fraction` below 1, and simulated faults."""
    fits_site_intercepts: ClassVar[bool] = False
    """False refuses `site_effect=intercept`."""
    refuses: ClassVar[Mapping[str, str]] = {}
    """Why it is unsound with an `aggregator`, `server_opt`, `codec`, `refit` or `privacy.noise`."""
    remedies: ClassVar[Sequence[str]] = ("lower local.lr", "set local.clip")
    """What a run that diverges suggests."""

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        """Raise `BadInputError` for other settings that the algorithm cannot serve."""

    # What it decides in a round, in order.

    def initial_state(self) -> State:
        """Return what `state` starts with."""
        return {}

    def cohort(self, server_round: int) -> list[int]:
        """Return the clients that train. Overriding it rules out client-level privacy."""
        return self.plan.cohort(server_round)

    def buffer_size(self) -> int | None:
        """Return how many arrivals make an asynchronous round, or None to wait for a cohort."""
        return None

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        """Return the scalars and arrays that every client of the round gets."""
        return {}

    def download(self, server_round: int, client: int) -> Arrays | None:
        """Return the sections that `client`, who may be new, gets in place of the weights."""
        return None

    def size(self, section: str) -> int:
        """Return how many values a section has. Overriding it rules out `parameter_groups`."""
        return len(self.weights.trainable)

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        """Raise `MalformedError` to drop a report whose values are impossible."""

    @abstractmethod
    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        """Return the step to add to the trainable weights, and update `state`."""

    def merge_buffers(self, replies: Sequence[Reply]) -> np.ndarray:
        """Return the global model's new float buffers."""
        return weighted_mean(replies, "buffers")

    # What it asks the clients. Each of these may change `weights` and `state`.

    def before_rounds(self, ask: Ask) -> None:
        """Query the clients once, before round 1."""

    def between_rounds(self, ask: Ask) -> None:
        """Query the clients after each round's step, before the model is scored."""

    def after_rounds(self, ask: Ask) -> None:
        """Query the clients for the final model alone: a resumed run goes on from before this."""

    # What comes of it.

    def predictor(self) -> Predictor:
        """Return the global model, if that is more than `weights`."""
        return Predictor([self.weights])

    def reason_to_stop(self) -> str | None:
        """Return text that ends the run early, such as `converged`. Asked before each round."""
        return None

    def result_tables(self) -> Mapping[str, Table]:
        """Return CSV files for the run folder, as `{stem: {title: column}}`."""
        return {}

    # What it can use.

    coordinator: Coordination

    def __init__(self, plan: Plan, settings: Any) -> None:
        self.plan: Plan = plan
        """The run: its `config`, its `seed`, and each client's number of training `rows`."""
        self.settings = settings
        """Its `Settings`."""
        self.weights: Weights = plan.initial
        """The global weights."""
        self.round = 0
        """The round's number, from 1."""
        self.notes: dict[str, Any] = {}
        """Values for the round's line of `metrics.jsonl`. A name that Undrift uses there gets the
        prefix `strategy_`."""
        self.state: State = self.initial_state()
        """NumPy arrays, `Weights` and JSON values, which are stored with the checkpoint."""

    def __init_subclass__(cls) -> None:
        nearest = next(vars(c) for c in cls.__mro__ if {"aggregate", "is_linear"} & vars(c).keys())
        if "is_linear" not in nearest:
            cls.is_linear = False  # a parent's promise says nothing of new code

    @property
    def versions(self) -> dict[int, int]:
        """The last round in which each client's state was accepted."""
        return self.coordinator.versions

    # Flower's methods. The coordinator serves them by calling the hooks above.

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self.coordinator.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        return self.coordinator.configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        return self.coordinator.aggregate_fit(server_round, results, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self.coordinator.evaluate(server_round, parameters)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self.coordinator.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return self.coordinator.aggregate_evaluate(server_round, results, failures)
