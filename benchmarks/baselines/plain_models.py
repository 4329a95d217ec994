"""The baselines' models, in plain PyTorch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def build(name: str, width: int) -> nn.Module:
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def scaled(inputs: Tensor) -> Tensor:
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs


@torch.no_grad()
def test(model: nn.Module, data: Mapping[str, Tensor]) -> float:
    guesses = torch.cat([model(scaled(x)).argmax(1) for x in data["test inputs"].split(500)])
    accuracy = (guesses == data["test labels"]).float().mean().item()
    print(f"test accuracy {accuracy:.4f}")
    return accuracy
