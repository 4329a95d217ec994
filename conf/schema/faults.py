"""`faults.*`: clients that fail."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    BelowOne,
    Count,
    Positive,
    Settings,
    Share,
)


class Faults(Settings):
    """What to do about clients that fail, and which failures to simulate."""

    timeout: Positive
    connect_timeout: Positive
    min_replies: Count
    lost_state: Literal["stop", "reset"]
    dropout: BelowOne
    stragglers: Annotated[float, Field(ge=0, le=1)]
    straggler_work: Share
    keep_stragglers: bool
