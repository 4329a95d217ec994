"""FedPrism (arXiv 2603.08252): global, cluster and private parts, and a specialist to route to.

server:  sends v = alpha * x + (1 - alpha) * sum of pi_k * C_k
client:  trains from v + gamma * P to y;  P <- P + (y - start);  returns z = y - gamma * P
         and trains its specialist alone
server:  x <- mean z;  C_k <- mean z by pi_k;  K-means on the z's last layers sets the next pi

A prediction mixes specialist and backbone by the specialist's confidence. The private part, the
centred prototypes and that confidence are our reading of the paper.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from conf import schema
from strategies.base.client import Instructions
from strategies.base.replies import Reply, Role
from strategies.families.clustered import Clustered, ClusterSettings, trained_floats
from strategies.families.kmeans import kmeans
from strategies.local import KeepingClient
from strategies.parts.round_metrics import UPDATE_SCALE
from task.files import Arrays, State
from task.models.groups import Group
from task.models.weights import Weights
from task.objectives.lookup import require
from task.predictor import Predictor
from task.seeds import stream
from task.training.trainer import Trained
from task.vectors import softmax, weighted_sum

ALPHA_STEP = 0.05

Unit = Annotated[float, Field(ge=0, le=1)]


class FedPrismClient(KeepingClient):
    def starting_weights(self, instructions: Instructions) -> Weights:
        shared = Weights.from_sections(self.received)
        self.alpha = self.state.get("alpha", self.settings.alpha)
        if "cluster_part" in self.received:
            self._parts = [shared, shared.with_floats(self.received["cluster_part"])]
            shared = shared.with_floats(_blend(self.alpha, *(p.floats() for p in self._parts)))
        private = np.float32(self.settings.gamma) * self.state.get("private", np.float32(0))
        return shared._replace(trainable=shared.trainable + private)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        context, settings = self.context, self.settings
        if settings.gamma:
            self.state["private"] = self.state.get("private", 0) + trained.update
        if settings.routing:
            self.keep(self.train(self.kept() or context.trainer.initial).weights)
        if settings.adaptive_alpha:
            first, second = (
                context.trainer.mean_loss(part, context.examples) for part in self._parts
            )
            change = ALPHA_STEP if first < second else -ALPHA_STEP
            self.state["alpha"] = min(1.0, max(0.0, self.alpha + change))
        return {
            "update": trained.update * (1 - settings.gamma),
            "alpha": np.array(self.alpha * 1.0),
            UPDATE_SCALE: np.array(1 / (1 - settings.gamma)),
        }

    def personalise(self, instructions: Instructions) -> Predictor:
        backbone, specialist = self.own_start(instructions), self.kept()
        if instructions["is_new"] and self.settings.routing:
            specialist = self.adapt(self.context.trainer.initial)
        if specialist is None:
            return Predictor([backbone])
        temperature, mixes_logits = self.settings.temperature, self.settings.mix == "logits"
        return Predictor([specialist, backbone], temperature=temperature, mixes_logits=mixes_logits)


class FedPrism(Clustered):
    client = FedPrismClient
    weighs_equally = True
    sends: ClassVar[Mapping[str, Role]] = {
        "update": Role.UPDATE,
        "alpha": Role.STATISTIC,
        UPDATE_SCALE: Role.STATISTIC,
    }

    class Settings(ClusterSettings):
        top: schema.Count
        """How many clusters a client belongs to at once."""
        tau: schema.Positive
        """The softmax temperature of a client's assignment to those clusters."""
        alpha: Unit
        """The global model's share of a client's backbone; the clusters' models have the rest. 0 is
        the ablation without a global part."""
        adaptive_alpha: bool
        """Whether each client moves its own alpha towards the part with the lower loss. It doubles
        the download."""
        gamma: schema.BelowOne
        """The weight of a client's private part. 0 is the ablation without one."""
        routing: bool
        """Whether a client also trains a specialist on its data alone, and mixes that into its
        predictions. `false` is the ablation without it."""
        temperature: schema.Positive
        """The softmax temperature of the specialist's confidence. Raise it if the specialist
        overfits."""
        mix: Literal["probabilities", "logits"] = "probabilities"
        """What is averaged over the specialist and the backbone."""

        def without_effect(self) -> dict[str, str]:
            unused = [] if self.routing else ["strategy.temperature", "strategy.mix"]
            return dict.fromkeys(unused, "without strategy.routing")

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        if settings.routing:
            advice = "; set strategy.routing=false"
            require(config.task, "confidence", "strategy.routing", "a confidence", advice)

    def initial_state(self) -> State:
        return {"models": np.tile(self.weights.floats(), (self.settings.clusters, 1))}

    def assignment(self, client: int) -> np.ndarray:
        settings, prototype = self.settings, self.state.get(f"prototype {client}")
        if prototype is None or "centres" not in self.state:
            return np.full(settings.clusters, 1 / settings.clusters)
        cosines = np.einsum("kd,d", _unit(self.state["centres"]), prototype, dtype=np.float64)
        cosines[np.argsort(-cosines, kind="stable")[settings.top :]] = -np.inf
        return softmax(cosines / settings.tau)

    def download(self, server_round: int, client: int) -> Arrays:
        if client not in self.plan.rows:
            return self.weights.sections()
        if self.settings.adaptive_alpha:
            return self.weights.sections() | {"cluster_part": self._cluster_part(client)}
        return self.weights.with_floats(self._backbone(client, self.settings.alpha)).sections()

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        size, head = self.size("update"), Group.named(self.plan.trainer.layout, "head")
        sent = np.array([self.assignment(reply.client) for reply in replies])
        models = [trained_floats(r, self._backbone(r.client, float(r["alpha"]))) for r in replies]
        for cluster, masses in zip(self.state["models"], sent.T, strict=True):
            if masses.any():
                cluster[:] = weighted_sum(models, masses / masses.sum())
        for reply, model in zip(replies, models, strict=True):
            # Centred, since raw last layers all point the same way.
            self.state[f"prototype {reply.client}"] = _unit(
                head.take(model) - head.take(self.weights.trainable)
            )
        self._recluster()
        now = {str(reply.client): self.assignment(reply.client) for reply in replies}
        self.notes["assignments"] = {client: pi.round(4).tolist() for client, pi in now.items()}
        if "centres" in self.state:
            self.notes["clusters"] = {client: int(pi.argmax()) for client, pi in now.items()}
        mean = weighted_sum(models, [reply.cohort_share for reply in replies])
        return mean[:size] - self.weights.trainable

    def _recluster(self) -> None:
        seen = [self.state[k] for c in self.plan.active if (k := f"prototype {c}") in self.state]
        if len(seen) >= self.settings.clusters:
            random, last = stream(self.plan.seed, "clusters"), self.state.get("centres")
            self.state["centres"] = kmeans(np.stack(seen), self.settings.clusters, random, last)

    def _cluster_part(self, client: int) -> np.ndarray:
        return weighted_sum(self.state["models"], self.assignment(client)).astype(np.float32)

    def _backbone(self, client: int, alpha: float) -> np.ndarray:
        return _blend(min(1.0, max(0.0, alpha)), self.weights.floats(), self._cluster_part(client))


def _blend(alpha: float, shared: np.ndarray, cluster_part: np.ndarray) -> np.ndarray:
    return weighted_sum([shared, cluster_part], [alpha, 1 - alpha]).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
