"""`clock.*`: how long simulated clients would take."""

from typing import Annotated

from pydantic import Field

from conf.schema.common import Settings

Rate = Annotated[float, Field(ge=1e-6, le=1e18)]


class Clock(Settings):
    """A virtual clock. Nothing sleeps: the time is worked out."""

    spread: Annotated[float, Field(ge=0, le=10)] | None = None
    """How much the clients' speeds and bandwidths differ: the deviation of their logarithm. With a
    number, each round logs `virtual_seconds`."""
    speed: Rate = 1000.0
    """The examples that the median client trains on in a second."""
    bandwidth: Rate = 1e7
    """The bytes that the median client sends or receives in a second."""
