"""Convolutional classifiers for small images."""

import math

import torch
from torch import Tensor, nn

MOBILENET = (
    (64, 1),
    (128, 2),
    (128, 1),
    (256, 2),
    (256, 1),
    (512, 2),
    *[(512, 1)] * 5,
    (1024, 2),
    (1024, 1),
)
GROUPS = 2


class ChannelsLast(nn.Sequential):
    """Lays images out pixel by pixel, in which convolution and pooling are faster."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(memory_format=torch.channels_last))  # type: ignore[no-untyped-call]


class PlainLeNet(ChannelsLast):
    """LeNet with no normalisation, whose gradients a CPU computes without autograd."""


def _norm(kind: str, channels: int) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    return nn.GroupNorm(math.gcd(GROUPS, channels), channels) if kind == "group" else nn.Identity()


def _conv(
    inputs: int, outputs: int, size: int, norm: str, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(
        inputs, outputs, size, stride, size // 2, groups=groups, bias=norm == "none"
    )
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, _norm(norm, outputs))


def _head(channels: int, outputs: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)]


def _two_convolutions(
    shape: list[int],
    outputs: int,
    norm: str,
    channels: tuple[int, int],
    padding: int,
    dense: list[int],
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    width, size, _ = shape
    for count in channels:
        layers += [
            nn.Conv2d(width, count, 5, padding=padding),
            _norm(norm, count),
            nn.MaxPool2d(2),
            nn.ReLU(),  # the same after pooling as before, on a quarter of the values
        ]
        width, size = count, (size - 4 + 2 * padding) // 2
    layers.append(nn.Flatten())
    width *= size * size
    for count in dense:
        layers += [nn.Linear(width, count), nn.ReLU()]
        width = count
    return [*layers, nn.Linear(width, outputs)]


def lenet(shape: list[int], outputs: int, norm: str) -> nn.Module:
    layers = _two_convolutions(shape, outputs, norm, (6, 16), padding=0, dense=[120, 84])
    return PlainLeNet(*layers) if norm == "none" else ChannelsLast(*layers)


def cnn(shape: list[int], outputs: int, norm: str) -> nn.Module:
    return ChannelsLast(*_two_convolutions(shape, outputs, norm, (32, 64), padding=2, dense=[512]))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str) -> None:
        super().__init__()
        stride = outputs // inputs
        first, last = _conv(inputs, outputs, 3, norm, stride), _conv(outputs, outputs, 3, norm)
        # Each block starts as the identity, which lets 110 layers train without a warm-up.
        nn.init.zeros_(next(last[norm != "none"].parameters()))
        self.body = nn.Sequential(first, nn.ReLU(), last)
        self.shortcut = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, norm, stride)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.body(images) + self.shortcut(images))


def resnet(shape: list[int], outputs: int, norm: str, depth: int) -> nn.Module:
    widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
    blocks = [
        _Residual(before, after, norm) for before, after in zip([16, *widths], widths, strict=False)
    ]
    return ChannelsLast(_conv(shape[0], 16, 3, norm), nn.ReLU(), *blocks, *_head(64, outputs))


def mobilenet(shape: list[int], outputs: int, norm: str) -> nn.Module:
    layers: list[nn.Module] = [_conv(shape[0], 32, 3, norm), nn.ReLU()]
    width = 32
    for count, stride in MOBILENET:
        layers += [_conv(width, width, 3, norm, stride, groups=width), nn.ReLU()]
        layers += [_conv(width, count, 1, norm), nn.ReLU()]
        width = count
    return ChannelsLast(*layers, *_head(width, outputs))
