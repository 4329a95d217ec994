"""What a strategy and the parts see of the runtime's `Coordinator`."""

from abc import abstractmethod

import flwr.server.strategy
from flwr.common import Parameters
from flwr.server import ClientManager

from strategies.base.replies import Reply
from task.files import Arrays, State
from task.models.groups import Groups
from task.predictor import Predictor


class Coordination(flwr.server.strategy.Strategy):
    """Serves Flower's methods for a strategy. A client proxy's `cid` is its partition id."""

    groups: Groups
    versions: dict[int, int]
    """The last round in which each client's state was accepted."""
    state: State
    """The parts' memory."""
    accepted: list[Reply]
    """The round's replies, before any part has pooled them."""
    final: Predictor | None
    """The global model once it has been refitted, after the last round."""

    @abstractmethod
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Return the global weights."""

    @abstractmethod
    def predictor(self) -> Predictor:
        """Return `final`, or else the strategy's global model."""

    @abstractmethod
    def packed(self, sections: Arrays) -> Parameters:
        """Return what travels, without the groups that clients keep."""

    @abstractmethod
    def address(self, server_round: int, client: int) -> dict[str, int]:
        """Return the keys that tell a client the round, and which version of its state to load."""
