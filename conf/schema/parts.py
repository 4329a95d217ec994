"""`server_opt.*`, `codec.*` and `attack.*`: what goes with any algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    BelowOne,
    Positive,
    Settings,
    Share,
)


class ServerSgd(Settings):
    name: Literal["sgd"]
    lr: Positive


class ServerMomentum(Settings):
    name: Literal["momentum"]
    lr: Positive
    beta: BelowOne


class ServerAdagrad(Settings):
    name: Literal["adagrad"]
    lr: Positive
    tau: Positive


class ServerAdam(Settings):
    name: Literal["adam", "yogi"]
    lr: Positive
    beta1: BelowOne
    beta2: BelowOne
    tau: Positive


class Off(Settings):
    name: Literal["none"]


class Quantize(Settings):
    name: Literal["quantize"]
    bits: Annotated[int, Field(ge=2, le=16)]


class Sparsify(Settings):
    name: Literal["topk", "randk"]
    ratio: Share


class LabelFlip(Settings):
    name: Literal["label_flip"]
    fraction: BelowOne


class UpdateAttack(Settings):
    name: Literal["sign_flip", "gaussian", "lie"]
    fraction: BelowOne
    scale: Annotated[float, Field(gt=0, le=1e9)]


ServerOpt = Annotated[
    ServerSgd | ServerMomentum | ServerAdagrad | ServerAdam, Field(discriminator="name")
]
Codec = Annotated[Off | Quantize | Sparsify, Field(discriminator="name")]
Attack = Annotated[Off | LabelFlip | UpdateAttack, Field(discriminator="name")]
MEAN = {"name": "mean", "_target_": "strategies.parts.aggregator.Mean"}
PLAIN_STEP = ServerSgd(name="sgd", lr=1.0)
