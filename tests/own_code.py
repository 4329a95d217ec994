"""A model, a loader and a partitioner, as a user would write them."""

import numpy as np
import torch
from sklearn.datasets import load_iris
from torch import nn

import undrift


class Awkward(nn.Sequential):
    """Has BatchNorm, dropout, a frozen layer and tied weights."""

    def __init__(self, in_features, num_classes, width=16):
        frozen, tied, twin = (nn.Linear(width, width) for _ in range(3))
        twin.weight = tied.weight
        super().__init__(
            nn.BatchNorm1d(in_features, momentum=0.5),
            nn.Linear(in_features, width),
            frozen.requires_grad_(False),
            nn.Dropout(0.1),
            tied,
            nn.ReLU(),
            twin,
            nn.Linear(width, num_classes),
        )


def iris(repeat=1):
    flowers = load_iris()
    names = flowers.target_names[flowers.target]
    return {"train": (flowers.data.repeat(repeat, 0), names.repeat(repeat))}


def two_sites():
    inputs = np.random.default_rng(0).normal(size=(40, 2)) + np.repeat([0, 10], 20)[:, None]
    rows = (inputs, np.arange(40) % 2, np.repeat(["north", "south"], 20).astype(object))
    return {"train": rows, "test": rows}


class ByLabel:
    """Has the interface of a flwr-datasets partitioner."""

    def __init__(self, num_partitions, partition_by, drop=0):
        self.num_partitions, self.column, self.drop = num_partitions, partition_by, drop

    def load_partition(self, number):
        owners = np.array(self.dataset[self.column]) % self.num_partitions
        return self.dataset.select(np.flatnonzero(owners == number)[self.drop :])


def two_classes():
    inputs = np.random.default_rng(0).normal(size=(120, 3))
    return {"train": (inputs, inputs.sum(1) > 0)}


class Shaped(nn.Module):
    """One small network, written in any of the ways that people write one."""

    def __init__(self, in_features, num_classes, style="plain", constant=None):
        super().__init__()
        self.style = style
        self.last = nn.Linear(5, 1 if style in ("one_logit", "flat_logit") else num_classes)
        self.first = nn.LazyLinear(5) if style == "lazy" else nn.Linear(in_features, 5)
        self.aside = nn.Linear(5, 7)
        if style == "complex":
            self.turn = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        if constant is not None:
            self.register_buffer("constant", torch.full((1000,), float(constant)))
            self.register_buffer("places", torch.arange(1000))

    def forward(self, inputs):
        features = self.first(inputs).tanh()
        if self.style == "complex":
            features = (features * self.turn).imag
        logits, aside = self.last(features), self.aside(features)
        styled = {"tuple": (aside, logits), "mapping": {"aside": aside, "logits": logits}}
        return (styled | {"flat_logit": logits[:, 0]}).get(self.style, logits)


class Late(nn.Linear):
    """Has a buffer that only real examples change."""

    def __init__(self, in_features, out_features, declared=False):
        super().__init__(in_features, out_features)
        self.register_buffer("negatives", torch.zeros(()))
        self.changing_buffers = ["negatives"] * declared

    def forward(self, inputs):
        self.negatives += self.training * (inputs < 0).sum()
        return super().forward(inputs)


CALLS = []


def counted():
    CALLS.append(1)
    return iris()


class Squashed(nn.Sequential):
    def __init__(self, in_features, num_classes):
        super().__init__(nn.Linear(in_features, num_classes), nn.Softmax(1))


class Absolute(undrift.Numbers):
    def loss(self, outputs, labels):
        return (outputs - labels).abs().mean()


class ElevenMillion(nn.Sequential):
    """As many weights as ResNet-18, for the digits."""

    def __init__(self):
        super().__init__(
            nn.Flatten(), nn.Linear(64, 3300), nn.Linear(3300, 3300), nn.Linear(3300, 10)
        )
