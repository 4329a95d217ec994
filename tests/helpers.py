"""Small problems with known answers, and shorthand for whole runs."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.common import parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from sklearn.datasets import load_digits
from torch import nn

from conf.compose import compose
from conf.groups import choices
from conf.overrides import parse
from server_app.loop import run_federation
from server_app.startup.resuming import config_for
from server_app.storage.run_folder import RunFolder
from strategies.base.plan import Plan
from strategies.runtime.client_runtime import context_for, open_message
from strategies.runtime.coordinator import coordinated
from strategies.runtime.lookup import find_aggregator, find_strategy
from strategies.runtime.state import parted
from strategies.transport.state_store import StateStore
from task.data.examples import Examples
from task.loading.data import load_data
from task.objectives.base import Objective
from task.training.trainer import Trainer
from undrift.engines.local import LocalGrid, simulated_nodes

REPOSITORY = Path(__file__).parents[1]


def half_squared_error(output, target):
    return 0.5 * ((output.squeeze(1) - target) ** 2).mean()


def with_loss(loss):
    return type("Given", (Objective,), {"loss": staticmethod(loss)})()


def quadratic(curvature, optimum, rows=1):
    """Examples on which a one-weight model has the loss h / 2 * (x - a)²."""
    root = np.sqrt(curvature)
    return Examples(np.full((rows, 1), root, np.float32), np.full(rows, root * optimum, np.float32))


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def regression(seed, rows, width=3, shift=0.0):
    random = np.random.default_rng(seed)
    inputs = random.normal(shift, 1, (rows, width)).astype(np.float32)
    return Examples(inputs, (inputs @ random.normal(size=width)).astype(np.float32))


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


Q2 = [quadratic(1, 0), quadratic(3, 1)]
UNEQUAL = [regression(seed, rows, shift=seed / 2) for seed, rows in enumerate([5, 40, 17, 9, 23])]


def full_gradient(model, examples):
    loss = half_squared_error(model(torch.tensor(examples.inputs)), torch.tensor(examples.labels))
    return torch.cat([g.ravel() for g in torch.autograd.grad(loss, [*model.parameters()])]).numpy()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


class _DirectProxy(GridClientProxy):
    def __init__(self, client_id, make_client):
        super().__init__(client_id, None, 0)
        self.make_client = make_client

    def fit(self, ins, timeout, group_id):
        return self.make_client(self.node_id).to_client().fit(ins)


class Toy:
    """A strategy and its clients on any model, driven by Flower's own Server."""

    count = 0

    def __init__(self, settings, clients, model=None, loss=half_squared_error, build=None, **plan):
        Toy.count += 1
        self.folder, self.round = Path(f"toy-{Toy.count}").resolve(), 0
        self.config = config = compose([*settings.split(), f"out={self.folder}"])
        self.trainer = Trainer(model or one_weight(), config.local, with_loss(loss))
        self.trainer.build = build
        kind, own = find_strategy(config)
        self.clients = clients = list(clients)
        self.rows = {n: len(examples) for n, examples in enumerate(clients)}
        plan = Plan(config, self.rows, self.trainer, find_aggregator(config), **plan)
        self.strategy = coordinated(kind(plan, own))

        def make_client(n):
            groups = self.strategy.coordinator.groups
            context = context_for(
                n, config, kind.sends, self.trainer, groups, clients[n], self.store(n)
            )
            return kind.client(context, own)

        self.make_client = make_client
        manager = SimpleClientManager()
        for n in self.rows:
            manager.register(_DirectProxy(n, make_client))
        self.server = Server(client_manager=manager, strategy=self.strategy)
        self.server.set_max_workers(1)
        self.server.parameters = self.strategy.initialize_parameters(manager)

    def store(self, client):
        return StateStore(self.folder / str(client))

    def run(self, rounds=1):
        for _ in range(rounds):
            self.round += 1
            parameters, _, (_, failures) = self.server.fit_round(self.round, None)
            assert not failures
            self.server.parameters = parameters
        return self.strategy.weights.trainable

    def state(self, client):
        return parted(self.store(client).load(self.strategy.versions.get(client, 0)))[0]

    def variate(self, client):
        return self.state(client).get("variate", np.zeros_like(self.strategy.weights.trainable))

    def predictor(self, client):
        self.strategy.coordinator.evaluation.is_closing = True
        message = self.strategy.coordinator.evaluation.query(
            self.round, client, self.server.parameters
        )
        user = self.make_client(client)
        return user.personalise(
            open_message(user, parameters_to_ndarrays(message.parameters), message.config)
        )


QUICK = {
    *("fedamp", "fedavg", "fedbabu", "fedbe", "fedclust", "fedhb_mixture", "fedhb_niw", "fednova"),
    *("fedpa", "fedper", "fedprism", "fedprox", "fedsub", "ifca", "local", "pfedme", "scaffold"),
    *("scaffold_prox", "ssf"),
}


def each_strategy(without=()):
    """The strategies that are marked slow have their oracles as quick tests."""
    names = [name for name in choices("strategy") if name not in without]
    return [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in names]


def network_for(strategy, model="model=mlp"):
    return "model=linear" if strategy == "newton" else model


def run_on(settings, grid=None, observers=()):
    """Run or resume in this process, and return the summary."""
    config = config_for(parse(settings.split())[0])
    nodes = simulated_nodes(config.clients or 10)
    grid = grid or LocalGrid(nodes, config.workers, config.engine == "batched")
    return run_federation(grid, config, observers)


def summary_of(folder):
    return RunFolder(folder).summary()


def metrics_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def write_digits(path, keep=lambda row, digit: True):
    pixels, digits = load_digits(return_X_y=True)
    table = np.column_stack([pixels, digits])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, table[[keep(n, digit) for n, digit in enumerate(digits)]], "%d", ",")
    return Path(path).resolve()


def odd_and_even_sites():
    return [
        {
            "partition-id": n,
            "state": f"s{n}",
            "data": str(write_digits(f"{n}.csv", lambda _, digit, n=n: digit % 2 == n)),
        }
        for n in range(2)
    ]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def rounds_logged(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def data_for(*settings):
    return load_data(compose([str(setting) for setting in settings]).data)
