"""`partition.*`: how a simulation deals rows to clients."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    Custom,
    Settings,
    Title,
)

Alpha = Annotated[float, Field(gt=0, le=1e9)]
PerClient = Annotated[int, Field(ge=1, le=10_000)]


class Iid(Settings):
    name: Literal["iid"]


class Dirichlet(Settings):
    name: Literal["dirichlet"]
    alpha: Alpha
    balanced: bool


class Quantity(Settings):
    name: Literal["quantity"]
    alpha: Alpha


class Classes(Settings):
    name: Literal["classes"]
    per_client: PerClient


class Shards(Settings):
    name: Literal["shards"]
    per_client: PerClient


class Length(Settings):
    name: Literal["length"]


class Natural(Settings):
    name: Literal["natural"]
    column: Title | None


class CustomPartition(Custom):
    column: Title | None


Partition = Annotated[
    Iid | Dirichlet | Quantity | Classes | Shards | Length | Natural | CustomPartition,
    Field(discriminator="name"),
]
