"""FedHB (Kim and Hospedales, 2023) with a mixture of K prototypes r_j over clients' weights.

c_j(m) = softmax over j of -|m - r_j|² / (2 s)
client:  m <- m - lr * (g + (m - sum of c_j(m) r_j) / (s n_i)); trains the gate to name the r_j
         nearest to m
server:  r_j <- sum of c_j(m) m / (s * cohort / N + sum of c_j(m)); averages the gate

A global prediction mixes the prototypes' by the gate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
import torch

from conf import schema
from strategies.base.client import Instructions
from strategies.base.replies import Reply, Role, weighted_mean
from strategies.families.clustered import ChoosingClient, Clustered, Clusters, trained_floats
from strategies.transport.wire import MalformedError
from task.files import Arrays, State
from task.models.weights import Weights
from task.predictor import Predictor
from task.seeds import stream
from task.training.sgd import Correction
from task.training.stepping import Step
from task.training.trainer import Trained
from task.vectors import softmax, square, weighted_sum

INITIAL_NOISE = 0.01
LEAST_MASS = 1e-3
FROM_THE_MEAN = -1


def squared_distances(model: np.ndarray, prototypes: np.ndarray, size: int) -> np.ndarray:
    return np.array([square(model[:size] - prototype[:size]) for prototype in prototypes])


def _start(prototypes: np.ndarray, cluster: int) -> np.ndarray:
    return prototypes.mean(0) if cluster == FROM_THE_MEAN else prototypes[cluster]


class FedHbMixtureClient(ChoosingClient):
    adapts_with_correction = True

    def starting_weights(self, instructions: Instructions) -> Weights:
        self.cluster = self.choose() if self.settings.start == "best" else FROM_THE_MEAN
        return self.whole(_start(self.received["models"], self.cluster))

    def correction(self, instructions: Instructions) -> Correction:
        return Correction(step=self._step)

    def _step(self, step: Step) -> None:
        if step.number == 1:
            self._prototypes = step.tensor(self.received["models"][:, : len(step.weights)])
        variance, gaps = self.settings.variance, step.weights - self._prototypes
        squares = torch.linalg.vector_norm(gaps, dim=1, dtype=torch.float64) ** 2
        shares = (squares / (-2 * variance)).softmax(0).float()
        pull = 1 / (variance * len(self.context.examples))
        direction = step.gradient().addmv_(gaps.T, shares, alpha=pull)
        stiffness = step.rate * pull
        step.descend(direction / (1 + stiffness) if stiffness > 1 else direction)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        prototypes, model = self.received["models"], trained.weights.trainable
        nearest = squared_distances(model, prototypes, len(model)).argmin()
        examples = replace(
            self.context.examples, labels=np.full(len(self.context.examples), nearest)
        )
        trainer = self.context.trainer.with_classes(len(prototypes))
        gate = trainer.initial.with_floats(self.received["gate"])
        gated = trainer.train(gate, examples, self.turn, Correction())
        sections = {"gate_update": gated.update, "gate_buffers": gated.weights.buffers}
        return super().report(start, trained, instructions) | sections

    def needs_adapting(self, instructions: Instructions) -> bool:
        return True


class FedHbMixture(Clustered):
    """`weights` is the prototype that explains most of the last cohort."""

    client = FedHbMixtureClient
    needs_sgd = weighs_equally = True
    sends: ClassVar[Mapping[str, Role]] = {
        "update": Role.UPDATE,
        "cluster": Role.STATISTIC,
        "gate_update": Role.UPDATE,
        "gate_buffers": Role.BUFFER,
    }

    class Settings(schema.Settings):
        clusters: Clusters
        """The number of prototypes, the models at the centres of the mixture."""
        variance: schema.Positive
        """The variance of clients' weights around a prototype. Smaller pulls them harder."""
        start: Literal["best", "mean"]
        """Where a client starts: at the prototype with its lowest loss, or at their mean, as in the
        paper."""

    @property
    def _gate(self) -> Weights:
        return self.plan.trainer.with_classes(self.settings.clusters).initial

    def initial_state(self) -> State:
        models = np.tile(self.weights.floats(), (self.settings.clusters, 1))
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.plan.trainer.layout.shapes])
        random = stream(self.plan.seed, "prototypes")
        if len(models) > 1:  # equal prototypes never separate
            for tensors in np.split(models, ends, axis=1)[:-1]:
                tensors += random.normal(0, INITIAL_NOISE * tensors[0].std(), tensors.shape)
        return {"models": models, "gate": self._gate.floats()}

    def size(self, section: str) -> int:
        gate = {"gate_update": self._gate.trainable, "gate_buffers": self._gate.buffers}
        return len(gate.get(section, self.weights.trainable))

    def check(self, sections: Mapping[str, np.ndarray]) -> None:
        if float(sections["cluster"]) not in range(FROM_THE_MEAN, self.settings.clusters):
            raise MalformedError(f"chose prototype {sections['cluster']}, which does not exist")

    def download(self, server_round: int, client: int) -> Arrays:
        return super().download(server_round, client) | {"gate": self.state["gate"]}

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        prototypes, variance, size = (
            self.state["models"],
            self.settings.variance,
            self.size("update"),
        )
        models = [trained_floats(r, _start(prototypes, int(r["cluster"]))) for r in replies]
        squares = np.array([squared_distances(model, prototypes, size) for model in models])
        shares = softmax(squares / (-2 * variance))
        for prototype, own in zip(prototypes, shares.T, strict=True):
            if (mass := own.sum()) >= LEAST_MASS:
                mean = weighted_sum(models, own / mass)
                mean[:size] *= mass / (mass + variance * len(replies) / len(self.plan.active))
                prototype[:] = mean
        gate = self._gate.with_floats(self.state["gate"]).trainable
        gate = gate + weighted_mean(replies, "gate_update")
        buffers = weighted_mean(replies, "gate_buffers")
        self.state["gate"] = np.concatenate([gate, buffers], dtype=np.float32)

        self.notes["clusters"] = {
            str(r.client): int(c.argmax()) for r, c in zip(replies, shares, strict=True)
        }
        self.notes["prototype_spread"] = float(squares.min(1).mean())
        self._leader = self.weights.with_floats(prototypes[shares.sum(0).argmax()])
        return self._leader.trainable.astype(np.float64) - self.weights.trainable

    def merge_buffers(self, replies: Sequence[Reply]) -> np.ndarray:
        return self._leader.buffers

    def predictor(self) -> Predictor:
        models = [self.weights.with_floats(prototype) for prototype in self.state["models"]]
        return Predictor(models, self._gate.with_floats(self.state["gate"]))
