"""A user's parts as written against the first release. Never edit this file: it must keep working."""

import numpy as np
import torch
from torch import nn

import undrift


def blobs(rows=150):
    random = np.random.default_rng(0)
    labels = np.arange(rows) % 3
    inputs = random.normal(size=(rows, 5)) + 2 * np.eye(5)[labels]
    return {"train": (inputs, np.array(["a", "b", "c"])[labels])}


class Net(nn.Module):
    """Has a setting called `head`, BatchNorm, and a constant buffer."""

    def __init__(self, in_features, num_classes, head="narrow"):
        super().__init__()
        width = {"narrow": 4, "wide": 6}[head]
        self.register_buffer("scale", torch.tensor(0.5))
        self.body = nn.Sequential(nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.Tanh())
        self.last = nn.Linear(width, num_classes)

    def forward(self, inputs):
        return self.last(self.body(inputs * self.scale))


class HeadFirst(nn.Module):
    def __init__(self, in_features, num_classes):
        super().__init__()
        self.register_buffer("shift", torch.ones(in_features))
        self.head = nn.Linear(4, num_classes)
        self.body = nn.Linear(in_features, 4)

    def forward(self, inputs):
        return self.head(self.body(inputs - self.shift).tanh())


class Shortened(undrift.Aggregator):
    class Settings(undrift.Settings):
        limit: float

    def combine(self, vectors, shares):
        factors = np.minimum(1, [self.settings.limit / np.linalg.norm(v) for v in vectors])
        self.notes = {"factor": factors}
        return sum(w * v for w, v in zip(shares * factors, vectors, strict=True))


class DriftingClient(undrift.Client):
    def correction(self, instructions):
        self.label_counts = np.bincount(self.context.examples.labels)
        offset = instructions["direction"] * 0.1 - self.state.get("memory", 0)
        return undrift.Correction(pull=0.1 / instructions["round"], offset=offset)

    def report(self, start, trained, instructions):
        jitter = self.turn.stream("jitter").normal(0, 0.01, len(trained.update))
        return {
            "update": trained.update,
            "memory": (trained.update * 0.1 + jitter).astype(np.float32),
            "classes": np.array(float(np.count_nonzero(self.label_counts))),
        }

    def settle(self, received):
        self.state["memory"] = self.state.get("memory", 0) + received["memory"]


class Drifting(undrift.Strategy):
    """Uses every documented hook of a global strategy."""

    client = DriftingClient
    sends = {  # noqa: RUF012
        "update": undrift.Role.UPDATE,
        "memory": undrift.Role.VARIATE,
        "classes": undrift.Role.STATISTIC,
    }
    needs_sgd = weighs_equally = is_linear = True

    def initial_state(self):
        return {"direction": np.zeros_like(self.weights.trainable), "rounds": 0}

    def instructions(self, server_round):
        return {"direction": self.state["direction"]}

    def aggregate(self, replies):
        change = sum(r.population_share * r["memory"] for r in replies)
        self.state["direction"] = (self.state["direction"] + change).astype(np.float32)
        self.state["rounds"] += 1
        self.notes["seen_loss"] = sum(r.cohort_share * float(r["loss"]) for r in replies)
        return sum(r.cohort_share * r["update"] for r in replies)


class OwnHeadClient(undrift.FedAvgClient):
    is_personal = True

    def starting_weights(self, instructions):
        weights = super().starting_weights(instructions)
        return weights._replace(trainable=weights.trainable * self.received["factor"])

    def correction(self, instructions):
        return undrift.Correction(step=self.take)

    def take(self, step):
        step.descend(step.gradient() + 0.01 * step.weights)

    def report(self, start, trained, instructions):
        self.state["tail"] = self.group("head").take(trained.weights.trainable)
        return {"update": trained.update}

    def personalise(self, instructions):
        start = self.starting_weights(instructions)
        if instructions["is_new"] or "tail" not in self.state:
            return undrift.Predictor([self.adapt(start)])
        own = self.group("head").put(start.trainable, self.state["tail"])
        return undrift.Predictor([start._replace(trainable=own)])


class OwnHead(undrift.FedAvg):
    """Uses every documented hook of a personalised strategy."""

    client = OwnHeadClient
    has_global_model = False

    def download(self, server_round, client):
        return self.weights.sections() | {"factor": np.float32([1 - 0.01 * client])}
