"""A model, a loader and a partitioner, as a user would write them."""

import numpy as np
from sklearn.datasets import load_iris
from torch import nn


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
