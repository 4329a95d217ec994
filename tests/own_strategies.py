"""Strategies as a user would write them: one sound, some faulty, and one that can be held up."""

import os
import time
from pathlib import Path

import numpy as np
import torch

import undrift
from strategies.scaffold import Scaffold, ScaffoldClient
from task.models.groups import Group


class SmoothingClient(undrift.FedAvgClient):
    def report(self, start, trained, instructions):
        self.state["turns"] = self.state.get("turns", 0) + 1
        self.state["sum"] = self.state.get("sum", 0) + trained.update
        return {"update": self.state["sum"] / self.state["turns"]}


class Smoothing(undrift.FedAvg):
    client = SmoothingClient

    class Settings(undrift.Settings):
        decay: float

    def initial_state(self):
        return {"rate": 1.0}

    def aggregate(self, replies):
        self.state["rate"] *= self.settings.decay
        return self.state["rate"] * super().aggregate(replies)


class Forgetful(undrift.FedAvg):
    rate = 1.0

    def aggregate(self, replies):
        self.rate /= 2
        return self.rate * super().aggregate(replies)


class UnseededClient(undrift.FedAvgClient):
    def report(self, start, trained, instructions):
        return {"update": trained.update * np.float32(np.random.default_rng().random())}


class Unseeded(undrift.FedAvg):
    client = UnseededClient


class BuggyClient(undrift.FedAvgClient):
    def correction(self, instructions):
        return undrift.Correction(pull=1 / self.context.client)


class Buggy(undrift.FedAvg):
    client = BuggyClient


class OnlyMu(undrift.FedAvg):
    class Settings(undrift.Settings):
        mu: float


class Crashing(undrift.FedAvg):
    def aggregate(self, replies):
        return replies[99]


class HeldClient(ScaffoldClient):
    """After saving its state, waits for as long as the file hold-CLIENT-ROUND exists."""

    def fit(self, parameters, config):
        result = super().fit(parameters, config)
        hold = Path(os.environ["HOLDS"], f"hold-{self.turn.client}-{self.turn.round}")
        if hold.exists():
            hold.with_suffix(".reached").touch()
        while hold.exists():
            time.sleep(0.1)
        return result


class Held(Scaffold):
    client = HeldClient


class TwoStrata(undrift.Classes):
    def strata(self, labels, training):
        return labels % 2

    def strata_names(self):
        return ["even", "odd"]


class KillsItsUnits(undrift.FedAvg):
    def aggregate(self, replies):
        step = super().aggregate(replies)
        body = Group.named(self.plan.trainer.layout, "body")
        return body.put(step, np.full(body.size(), -1e9))


class ClassMeansClient(undrift.Client):
    def answer(self, question, arguments):
        one_hot = torch.eye(len(self.label_counts), dtype=torch.float64)
        batches = self.batches(self.global_weights)
        sums = sum(one_hot[batch.labels].T @ batch.features.double() for batch in batches)
        return {"sums": sums * arguments["factor"], "rows": self.label_counts}


class ClassMeans(undrift.FedAvg):
    """Makes a linear model the classifier by nearest class mean."""

    client = ClassMeansClient

    def solve(self, ask):
        total = ask("means", {"sums": (10, 64), "rows": 10}, factor=1e6)
        means = total["sums"] / total["rows"][:, None] / 1e6
        weights = np.concatenate([means.ravel(), -0.5 * (means**2).sum(1)])
        self.weights = self.weights._replace(trainable=weights)


class MeansBefore(ClassMeans):
    def before_rounds(self, ask):
        self.solve(ask)


class MeansBetween(ClassMeans):
    def between_rounds(self, ask):
        self.notes["rows"] = ask("means", {"sums": (10, 64), "rows": 10}, factor=1)["rows"].sum()


class MeansAfter(ClassMeans):
    def after_rounds(self, ask):
        self.solve(ask)


class FedExp(undrift.FedAvg):
    is_linear = True

    def aggregate(self, replies):
        mean = super().aggregate(replies)
        squares = sum(r.cohort_share * np.square(r["update"]).sum() for r in replies)
        return max(1, squares / (2 * np.square(mean).sum() + 1e-12)) * mean


class KeptNorms(undrift.FedAvg):
    parameter_groups = {"norm": "kept", "7.b*": "frozen"}  # noqa: RUF012


class CarelessClient(undrift.Client):
    """Takes names that the runtime uses too, empties its state, and reports in other types."""

    def starting_weights(self, instructions):
        assert (instructions["state"], instructions["work"]) == ("mine", 7)
        return super().starting_weights(instructions)

    def report(self, start, trained, instructions):
        self.state = {}
        return {"update": trained.update.astype(float), "loss": 123}


class Careless(undrift.FedAvg):
    client = CarelessClient
    sends = {"update": undrift.Role.UPDATE, "loss": undrift.Role.STATISTIC}  # noqa: RUF012

    def instructions(self, server_round):
        return {"state": "mine", "work": np.int64(7)}

    def aggregate(self, replies):
        self.state["nested"] = {"value": np.float32(1)}
        self.notes |= {"theirs": np.float32(replies[0]["loss"]), "list": np.arange(2)}
        self.notes |= {"round": -1, "test_accuracy": 2, "undefined": np.nan}
        return super().aggregate(replies)
