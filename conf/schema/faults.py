"""`faults.*`: clients that fail."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Settings,
    Share,
)
from conf.schema.traits import Is


class Faults(Settings):
    """What to do about clients that fail, and which failures to simulate."""

    timeout: Annotated[Positive, Is.OPERATIONAL]
    """Seconds to wait for a round's replies before going on without the late ones. The local engine
    always waits."""
    connect_timeout: Annotated[Positive, Is.OPERATIONAL]
    """Seconds to wait for nodes that are not connected."""
    rejoin_timeout: Annotated[NonNegative, Is.OPERATIONAL] = 0.0
    """Seconds that a run pauses for a deployed site that has left or restarted, so that it can do
    its part after all. `undrift deploy run` makes it 300 unless you set it."""
    min_replies: Annotated[Count, Is.OPERATIONAL]
    """The fewest usable replies that make a round. With fewer the run fails, and keeps its
    checkpoint."""
    lost_state: Annotated[Literal["stop", "reset"], Is.OPERATIONAL]
    """What to do when a client's stored state is gone. `stop` ends the run; `reset` keeps the model
    and starts the algorithm's state again."""
    dropout: Annotated[BelowOne, Is.PROBLEM | Is.SIMULATED]
    """Simulated: the share of each round's clients whose reply is lost."""
    stragglers: Annotated[float, Field(ge=0, le=1), Is.PROBLEM | Is.SIMULATED]
    """Simulated: the share of each round's clients that take fewer steps."""
    straggler_work: Annotated[Share, Is.PROBLEM | Is.SIMULATED]
    """The share of its steps that a straggler takes."""
    keep_stragglers: bool
    """Whether the server uses the stragglers' partial work, or drops it."""
