"""A user's parts, written from the docs of 0.1.0 alone. They use every hook and name shown there.

Never edit this file to make a test pass: it must keep working as it is.
"""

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
        offset = instructions["direction"] * 0.1 - self.state.get("memory", 0)
        return undrift.Correction(pull=0.1 / instructions["round"], offset=offset)

    def report(self, start, trained, instructions):
        jitter = self.turn.stream("jitter").normal(0, 0.01, len(trained.update))
        return {
            "update": trained.update,
            "memory": (trained.update * 0.1 + jitter).astype(np.float32),
            "classes": np.array(float((self.label_counts > 0).sum())),
        }

    def settle(self, received):
        self.state["memory"] = self.state.get("memory", 0) + received["memory"]


class Drifting(undrift.Strategy):
    """Has control variates."""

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
        self.notes["classes"] = sum(r.cohort_share * float(r["classes"]) for r in replies)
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
    """Has personal models only."""

    client = OwnHeadClient
    has_global_model = False

    def download(self, server_round, client):
        return self.weights.sections() | {"factor": np.float32([1 - 0.01 * client])}


class PhasedClient(undrift.Client):
    adapts_with_correction = True

    def correction(self, instructions):
        return undrift.Correction(
            pull=self.settings.pull, anchor=0.9 * self.global_weights.trainable
        )

    def local_round(self, start, correction):
        head_first = self.train(start, frozen="body", epochs=1)
        self.state["first"] = head_first.weights
        return self.train(head_first.weights, correction=correction)

    def loss(self, batch: undrift.Batch):
        teacher = batch.frozen(self.global_weights)
        drift = (batch.features - teacher.features).square().mean()
        shrunk = batch.loss_of(batch.outputs * (1 + 0.1 * (self.label_counts > 0)))
        return (batch.loss + shrunk) / 2 + drift * len(batch.inputs) / len(batch.labels)

    def report(self, start: undrift.Weights, trained: undrift.Trained, instructions):
        gradient = self.full_gradient(trained.weights)
        moved = trained.weights.trainable - start.trainable - 0.1 * trained.reach * gradient
        facts = [trained.loss, trained.examples / trained.steps, self.turn.round + self.turn.client]
        return {"update": moved / 2, "update_scale": 2.0, "facts": np.float32(facts)}

    def answer(self, question, arguments):
        total = sum(b.loss * len(b.labels) for b in self.batches(self.global_weights))
        return {"sums": [float(total) * arguments["factor"], float(self.label_counts.sum())]}

    def needs_adapting(self, instructions):
        return instructions["is_new"] and super().needs_adapting(instructions)


class Phased(undrift.Strategy):
    """Has queries, and the hooks that few algorithms need."""

    client = PhasedClient
    sends = {  # noqa: RUF012
        "update": undrift.Role.UPDATE,
        "update_scale": undrift.Role.STATISTIC,
        "facts": undrift.Role.BUFFER,
    }
    needs_everyone = True
    refuses = {"codec": "its facts must arrive whole"}  # noqa: RUF012
    remedies = ("lower strategy.pull",)

    class Settings(undrift.Settings):
        pull: float

    @classmethod
    def refuse(cls, config, settings):
        if settings.pull < 0:
            raise undrift.BadInputError("strategy.pull would push")

    def cohort(self, server_round):
        return sorted(self.plan.rows)[(server_round + self.plan.seed) % 2 :]

    def size(self, section):
        return 3 if section == "facts" else super().size(section)

    def check(self, sections):
        if sections["facts"][2] == 4:
            raise undrift.MalformedError("its round and id add up to four")

    def aggregate(self, replies: list[undrift.Reply]):
        self.state["last"] = [reply.client for reply in replies]
        loss = sum(r.cohort_share * r["facts"][0] for r in replies)
        return sum(r.cohort_share * r["update_scale"] * r["update"] for r in replies) / (1 + loss)

    def merge_buffers(self, replies):
        return (super().merge_buffers(replies) + self.weights.buffers) / 2

    def shrink(self, ask):
        loss, rows = ask("loss", {"sums": 2}, factor=0.1)["sums"]
        self.weights = self.weights._replace(trainable=self.weights.trainable * (1 - loss / rows))
        self.state["losses"] = [*self.state.get("losses", []), loss / rows]

    before_rounds = between_rounds = after_rounds = shrink

    def predictor(self):
        trainable, buffers, counters = self.weights
        halved = undrift.Weights(trainable / 2, buffers, counters)
        return undrift.Predictor([self.weights, halved], gate=None, temperature=1.0)

    def reason_to_stop(self):
        return "one to spare" if self.round == self.plan.config.rounds - 1 else None

    def result_tables(self):
        return {"losses": {"loss": self.state["losses"]}}


class SteppingClient(undrift.Client):
    def correction(self, instructions):
        return undrift.Correction(step=self.take)

    def take(self, step):
        start, gradient = step.tensor(self.global_weights.trainable), step.gradient()
        ahead = step.gradient(at=step.weights - step.rate * gradient)
        step.split(ahead)[0].mul_(0.5)
        step.descend(ahead + (step.weights - start) / step.number)


class Buffered(undrift.FedAvg):
    """Has asynchronous rounds, and keeps and freezes layers."""

    client = SteppingClient
    parameter_groups = {"*.bias": "frozen", "norm": "kept"}  # noqa: RUF012

    def buffer_size(self):
        return 2

    def aggregate(self, replies):
        return sum(r.cohort_share * r["update"] / (1 + r.staleness) for r in replies)


class Descending(undrift.FedAvg):
    """Trains by queries alone."""

    trains_clients = False

    class client(undrift.Client):  # noqa: N801
        def answer(self, question, arguments):
            return {"gradient": self.full_gradient(self.global_weights)}

    def between_rounds(self, ask):
        gradient = ask("gradient", {"gradient": len(self.weights.trainable)})["gradient"]
        self.weights = self.weights._replace(trainable=self.weights.trainable - 0.1 * gradient)
        self.notes["train_loss"] = float(gradient @ gradient)


class Private(undrift.FedAvg):
    """Goes with record-level privacy."""

    class client(undrift.FedAvgClient):  # noqa: N801
        only_trains = True

        def report(self, start, trained, instructions):
            return {"update": np.zeros_like(trained.update) + np.isnan(trained.loss)}


class Midrange(undrift.Aggregator):
    fewest = 2

    def combine(self, vectors, shares):
        return (np.max(vectors, 0) + np.min(vectors, 0)) / 2

    def combine_buffers(self, buffers, shares):
        return np.median(buffers, 0)


class Brier(undrift.Objective):
    """Classes under squared error, from the base class up."""

    reads_text, reads_lists = True, False
    headline, lower_is_better = "mistakes", ("mistakes",)

    @property
    def outputs(self):
        return len(self.classes)

    @classmethod
    def names(cls, cells):
        return sorted(cells)

    def encode(self, cells):
        return np.array([list(self.classes).index(cell) for cell in cells], np.int64)

    def shaped(self, outputs):
        return outputs.reshape(len(outputs), self.outputs)

    def regression_targets(self, labels):
        return nn.functional.one_hot(labels, self.outputs).float()

    def loss(self, outputs, labels):
        errors = (outputs - self.regression_targets(labels)).square().sum(1)
        return (errors * getattr(self, "scales", torch.ones(self.outputs))[labels]).mean() / 2

    def tally(self, labels, outputs):
        return {"wrong": (outputs.argmax(1) != labels).sum()}

    def scores(self, tally):
        return {"mistakes": tally["wrong"] / tally["rows"]}

    def curves(self, tally):
        return {"wrong": {"x": [0.0, 1.0], "y": [0.0, float(tally["wrong"])]}}

    def is_possible(self, tally):
        return tally["wrong"] <= tally["rows"]

    def is_possible_score(self, headline):
        return 0 <= headline <= 1

    def columns(self, outputs):
        return {"guess": [self.classes[n] for n in outputs.argmax(1)]}

    def probabilities(self, outputs):
        return {f"p_{name}": outputs[:, n].clip(0, 1) for n, name in enumerate(self.classes)}

    def label_counts(self, labels):
        return np.bincount(labels, minlength=self.outputs)

    support = label_counts

    def strata(self, labels, training):
        return labels

    def strata_names(self):
        return list(self.classes)

    def constant(self, counts):
        return np.float32(counts) / sum(counts)

    def mix(self, outputs, shares):
        return (outputs * shares[..., None]).sum(0)

    def balance(self, counts):
        self.scales = torch.linspace(0.5, 1.5, len(counts))

    def flipped(self, labels):
        return (labels + 1) % self.outputs

    def row_weights(self, labels):
        return 1.0 + labels

    def calibrations(self, means, explained):
        return [(0.5, 0.0), (1.0, 0.0)]


OTHER_HOOKS = {
    undrift.Classes: "loss_and_slope headlines for_transformers answer trees cells cell_scores soft_labels confidence",
    undrift.Numbers: "loss_and_slope for_transformers answer trees regression_targets",
    undrift.Labels: "names encode support",
}
"""The hooks of the built-in Objectives that a subclass may call through `super()`."""
