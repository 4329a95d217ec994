"""The linear model and the MLP."""

from torch import Tensor, nn


class FlatLinear(nn.Linear):
    """A linear layer that also takes images."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1).to(self.weight.dtype))


class Mlp(nn.Sequential):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(FlatLinear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def is_dense(model: nn.Module) -> bool:
    return type(model) in (FlatLinear, Mlp)
