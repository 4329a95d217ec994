"""What the strategies with several models share. A model is a row of its floats."""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from conf import schema
from conf.errors import BadInputError
from strategies.base.client import Instructions
from strategies.base.plan import Plan
from strategies.base.replies import Reply, Role
from strategies.base.strategy import Strategy
from strategies.fedavg import FedAvgClient
from strategies.transport.wire import MalformedError
from task.files import Arrays
from task.models.weights import Weights
from task.training.trainer import Trained
from task.vectors import weighted_sum

log = logging.getLogger("undrift")

USUAL_CLUSTERS = 5
Clusters = Annotated[int, Field(ge=1, le=1000)]


class ClusterSettings(schema.Settings):
    clusters: Clusters | None
    """The number of clusters. With null it is 5, or with fewer than 5 clients, half their number,
    rounded down and at least 1."""

    @classmethod
    def comparable(cls, block: dict[str, Any]) -> dict[str, Any]:
        return block | {"clusters": block.get("clusters") or USUAL_CLUSTERS}


def trained_floats(reply: Reply, start: np.ndarray) -> np.ndarray:
    """Return the model of a client that was sent `start`."""
    update = reply["update"]
    return np.concatenate(
        [start[: len(update)] + update, reply.sections.get("buffers", update[:0])]
    )


class ChoosingClient(FedAvgClient):
    """Starts from one of the server's models, and says which."""

    is_personal = True

    def model(self, cluster: int) -> Weights:
        return self.whole(self.received["models"][cluster])

    def whole(self, floats: np.ndarray) -> Weights:
        weights = self.context.trainer.initial.with_floats(floats)
        return weights._replace(counters=self.received["counters"])

    def choose(self) -> int:
        """Return the model with the lowest loss on the client's training data."""
        context, count = self.context, len(self.received["models"])
        models = (context.with_kept(self.model(k)) for k in range(count))
        losses = [context.trainer.mean_loss(model, context.examples) for model in models]
        return int(np.argmin(np.nan_to_num(losses, nan=np.inf)))

    def starting_weights(self, instructions: Instructions) -> Weights:
        self.cluster = self.choose()
        return self.model(self.cluster)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        return {"update": trained.update, "cluster": np.array(float(self.cluster))}

    def needs_adapting(self, instructions: Instructions) -> bool:
        return False


class Clustered(Strategy):
    """Keeps `state["models"]`, with a row for each cluster."""

    refuses: ClassVar[Mapping[str, str]] = {
        "server_opt": "its server takes no step along a mean update"
    }
    Settings: ClassVar[type[schema.Settings]] = ClusterSettings

    def __init__(self, plan: Plan, settings: Any) -> None:
        clients = len(plan.active)
        if settings.clusters is None:
            count = USUAL_CLUSTERS if clients >= USUAL_CLUSTERS else max(1, clients // 2)
            settings = settings.model_copy(update={"clusters": count})
            if count != USUAL_CLUSTERS:
                log.info("With %d clients, strategy.clusters is %d", clients, count)
        if settings.clusters > clients:
            raise BadInputError(
                f"strategy.clusters={settings.clusters}, "
                f"but only {clients} clients have data to train on"
            )
        super().__init__(plan, settings)

    def download(self, server_round: int, client: int) -> Arrays:
        return {"models": self.state["models"], "counters": self.weights.counters}


class Choosing(Clustered):
    """FedAvg within each cluster. A cluster that nobody chose is kept."""

    class Settings(ClusterSettings):
        def without_effect(self) -> dict[str, str]:
            return dict.fromkeys(("personal.epochs", "personal.lr"), "where clients pick a cluster")

    has_global_model = False
    sends: ClassVar[Mapping[str, Role]] = {"update": Role.UPDATE, "cluster": Role.STATISTIC}

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        if float(sections["cluster"]) not in range(len(self.state["models"])):
            raise MalformedError(f"chose cluster {sections['cluster']}, which does not exist")

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        self.notes["clusters"] = {str(reply.client): int(reply["cluster"]) for reply in replies}
        for cluster, model in enumerate(self.state["models"]):
            if members := [reply for reply in replies if reply["cluster"] == cluster]:
                shares = np.array([reply.cohort_share for reply in members])
                trained = (trained_floats(reply, model) for reply in members)
                model[:] = weighted_sum(trained, shares / shares.sum())
        return np.zeros(())
