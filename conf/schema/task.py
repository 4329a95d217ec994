"""`task.*`: which data a run reads, and what it predicts."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from conf.schema.common import (
    MAX_CLIENTS,
    BelowOne,
    Custom,
    Settings,
    Title,
    Titles,
)


def is_hub_id(path: str) -> bool:
    """Tell OWNER/NAME from a path, which composing has made absolute."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path))


TARGETS = ("class", "number")


def _known_target(target: str) -> str:
    if target not in TARGETS and not re.fullmatch(r"\w+([.:]\w+)+", target):
        raise ValueError(
            f"task.target={target} should be {', '.join(TARGETS)}, or an Objective's MODULE.CLASS"
        )
    return target


Target = Annotated[str, AfterValidator(_known_target)]


class _Task(Settings):
    path: str | None
    validation: BelowOne


class Tokenised(_Task):
    tokenizer: str
    max_tokens: Annotated[int, Field(ge=3, le=4096)]


class Pictures(_Task):
    name: str
    augment: Literal["none", "crop", "crop_flip"]
    center: bool


class UsersData(_Task):
    path: str
    subset: str | None
    label: Title
    target: Target
    group: Title | None
    standardize: bool


class Digits(_Task):
    name: Literal["digits"]


class AgNews(Tokenised):
    name: Literal["ag_news"]


class ImageBenchmark(Pictures):
    name: Literal["mnist", "fashion_mnist", "emnist", "svhn", "cifar10", "cifar100"]


class Corrupted(Pictures):
    name: Literal["cifar100_c"]
    severity: Annotated[int, Field(ge=1, le=5)]
    held_out: Annotated[int, Field(ge=0, le=9)]


class Regression(_Task):
    name: Literal["regression"]
    path: None
    sites: Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
    heterogeneity: Annotated[float, Field(ge=0, le=1e6)]


class Text(UsersData, Tokenised):
    name: Literal["text"]
    text: Annotated[Titles, Field(min_length=1)]
    decimal: Literal["auto", "point", "comma"]


class Table(UsersData):
    name: Literal["table"]
    ignore: Titles
    categories: Titles
    decimal: Literal["auto", "point", "comma"]


class Image(UsersData, Pictures):
    name: Literal["image"]
    image: Title
    size: Annotated[int, Field(ge=1, le=512)]
    channels: Literal[1, 3]


class CustomTask(Custom):
    path: str | None
    validation: BelowOne
    target: Target


Task = Annotated[
    Digits | AgNews | ImageBenchmark | Corrupted | Regression | Text | Table | Image | CustomTask,
    Field(discriminator="name"),
]


def target_of(task: Task) -> str:
    return getattr(task, "target", "number" if isinstance(task, Regression) else "class")
