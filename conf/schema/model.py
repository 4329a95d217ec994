"""`model.*`: the network."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    Custom,
    Positive,
    Settings,
    Title,
    Width,
)


class _Model(Settings):
    head: Title | None = None


class Linear(_Model):
    name: Literal["linear"]


class Mlp(_Model):
    name: Literal["mlp"]
    hidden: Width


class _Embedded(_Model):
    embedding: Width
    embedding_scale: Positive


class Bag(_Embedded):
    name: Literal["bag"]


class Gru(_Embedded):
    name: Literal["gru"]
    hidden: Width


class Convolutional(_Model):
    name: Literal["lenet", "cnn", "resnet20", "resnet110", "mobilenet"]
    norm: Literal["none", "batch", "group"]


class Transformer(_Model):
    name: Literal["transformer"]
    pretrained: str
    train: Literal["all", "head", "lora"]
    lora_rank: Annotated[int, Field(ge=1, le=1024)]


class CustomModel(Custom):
    pass


Model = Annotated[
    Linear | Mlp | Bag | Gru | Convolutional | Transformer | CustomModel,
    Field(discriminator="name"),
]
