"""`partition.*`: how a simulation deals rows to clients."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    Custom,
    Settings,
    Title,
)
from conf.schema.traits import Is

Alpha = Annotated[float, Field(gt=0, le=1e9)]
PerClient = Annotated[int, Field(ge=1, le=10_000)]


class Iid(Settings):
    name: Literal["iid"]


class Dirichlet(Settings):
    name: Literal["dirichlet"]
    alpha: Alpha
    """The concentration of the Dirichlet draw that divides each class among the clients. Smaller is
    more skewed."""
    balanced: bool
    """Whether a client that already holds an even share of the rows is given no more classes."""


class Quantity(Settings):
    name: Literal["quantity"]
    alpha: Alpha
    """The concentration of the Dirichlet draw of the clients' sizes. Smaller gives more unequal
    sizes."""


class Classes(Settings):
    name: Literal["classes"]
    per_client: PerClient
    """The number of classes that each client holds."""


class Shards(Settings):
    name: Literal["shards"]
    per_client: PerClient
    """The number of label-sorted shards that each client is dealt."""


class Length(Settings):
    name: Literal["length"]


class Natural(Settings):
    name: Literal["natural"]
    column: Annotated[Title | None, Is.TEXT]
    """The column that names each row's site. Tasks that bring their own sites need none."""


class CustomPartition(Custom):
    column: Annotated[Title | None, Is.TEXT]
    """A column to partition by, in place of the label."""


Partition = Annotated[
    Iid | Dirichlet | Quantity | Classes | Shards | Length | Natural | CustomPartition,
    Field(discriminator="name"),
]
