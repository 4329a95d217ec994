"""`model.*`: the network."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    Custom,
    Positive,
    Settings,
    Title,
    Titles,
    Width,
)
from conf.schema.traits import Is


class _Model(Settings):
    head: Title | None = None
    """The name of the module that is the head, as `named_modules()` gives it. With null it is the
    layer that makes the output."""


class Linear(_Model):
    name: Literal["linear"]


class Mlp(_Model):
    name: Literal["mlp"]
    hidden: Width
    """The width of the hidden layer."""


class _Embedded(_Model):
    embedding: Width
    """The size of a token's embedding."""
    embedding_scale: Positive
    """Embeddings are stored this many times smaller than they are used, which multiplies their SGD
    rate by its square. With AdamW, set it to 1."""


class Bag(_Embedded):
    name: Literal["bag"]
    min_tokens: Annotated[int, Field(ge=1, le=4096)] = 16
    """A shorter text is padded with zeros to this many tokens before they are averaged. In the mean
    of fewer, each has so large a share of the gradient that SGD diverges."""


class Gru(_Embedded):
    name: Literal["gru"]
    hidden: Width
    """The size of the GRU's hidden state."""


class Convolutional(_Model):
    name: Literal["lenet", "cnn", "resnet20", "resnet110", "mobilenet"]
    norm: Literal["none", "batch", "group"]
    """The normalisation layers: none, BatchNorm, or GroupNorm with two groups."""


class Transformer(_Model):
    name: Literal["transformer"]
    pretrained: Annotated[str, Is.PATH]
    """A Hugging Face hub id or a folder, with safetensors weights."""
    train: Literal["all", "head", "lora"]
    """What is trained: every weight, the head alone, or LoRA adapters and the head."""
    lora_rank: Annotated[int, Field(ge=1, le=1024)]
    """The rank of the LoRA adapters."""
    revision: Annotated[Title | None, Is.TEXT] = None
    """The branch, tag or commit to take from the hub. With null it is the main branch. The run
    records the commit, and keeps to it."""
    pooling: Literal["auto", "mean", "cls"] = "cls"
    """How a text becomes one vector. `mean` averages its tokens. `cls` uses the architecture's own
    head, which reads the first token, or a decoder's last. `auto` is `mean` for a sentence encoder
    that declares it."""
    freeze: Annotated[Titles, Is.TEXT] = []  # noqa: RUF012
    """Modules that neither train nor travel, by a part of their names, such as
    `[embeddings,layer.0]`. With `lora_A`, averaging LoRA adapters is exact."""
    dropout: bool = True
    """Whether dropout layers act in training. `model.train=head` never has dropout."""
    gradient_checkpointing: bool = False
    """Whether activations are computed again in the backward pass, which takes less memory and more
    time."""
    image_size: Annotated[int, Field(ge=16, le=1024)] | None = None
    """The side, in pixels, at which the model reads images. With null it is the model's own."""


class CustomModel(Custom):
    pass


Model = Annotated[
    Linear | Mlp | Bag | Gru | Convolutional | Transformer | CustomModel,
    Field(discriminator="name"),
]
