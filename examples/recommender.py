"""Matrix factorisation in which each user is a client, whose embedding never leaves it."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pandas
import torch
from torch import Tensor, nn

import undrift


def load(path: str) -> dict[str, tuple[np.ndarray, ...]]:
    """Read ratings as MovieLens writes them. Items are numbered in the order of their ids."""
    ratings = pandas.read_csv(path)
    items = np.unique(ratings["movieId"], return_inverse=True)[1]
    return {"train": (items[:, None], ratings["rating"].to_numpy(), ratings["userId"].to_numpy())}


class Factors(nn.Module):
    """A client has one user, so the model has one user's embedding. Its last value is a bias."""

    def __init__(self, items: int, width: int = 8, usual: float = 3.5) -> None:
        super().__init__()
        self.items = nn.Embedding.from_pretrained(
            0.1 * torch.randn(items, width + 1), freeze=False, sparse=True
        )
        self.user, self.usual = nn.Parameter(torch.zeros(width + 1)), usual

    def forward(self, inputs: Tensor) -> Tensor:
        items = self.items(inputs[:, 0])
        return self.usual + items[:, :-1] @ self.user[:-1] + items[:, -1] + self.user[-1]


class PrivateUsers(undrift.FedAvg):
    parameter_groups: ClassVar[Mapping[str, str]] = {"user": "kept"}
