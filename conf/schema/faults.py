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


class Faults(Settings):
    """What to do about clients that fail, and which failures to simulate."""

    timeout: Positive
    """Seconds to wait for a round's replies before going on without the late ones. The local engine
    always waits."""
    connect_timeout: Positive
    """Seconds to wait for nodes that are not connected."""
    rejoin_timeout: NonNegative = 0.0
    """Seconds that a run pauses for a deployed site that has left or restarted, so that it can do
    its part after all. `undrift deploy run` makes it 300 unless you set it."""
    min_replies: Count
    """The fewest usable replies that make a round. With fewer the run fails, and keeps its
    checkpoint."""
    lost_state: Literal["stop", "reset"]
    """What to do when a client's stored state is gone. `stop` ends the run; `reset` keeps the model
    and starts the algorithm's state again."""
    dropout: BelowOne
    """Simulated: the share of each round's clients whose reply is lost."""
    stragglers: Annotated[float, Field(ge=0, le=1)]
    """Simulated: the share of each round's clients that take fewer steps."""
    straggler_work: Share
    """The share of its steps that a straggler takes."""
    keep_stragglers: bool
    """Whether the server uses the stragglers' partial work, or drops it."""
