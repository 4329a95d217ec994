"""Strategies as a user would write them: one sound, some faulty, and one that can be held up."""

import os
import time
from pathlib import Path

import numpy as np

import undrift
from strategies.scaffold import Scaffold, ScaffoldClient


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
        return undrift.Correction(pull=1 / self.bench.client)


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


class KillsItsUnits(undrift.FedAvg):
    def aggregate(self, replies):
        step = super().aggregate(replies)
        step[: self.plan.trainer.layout.body] = -1e9
        return step
