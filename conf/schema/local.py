"""`local.*`: training at a client."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from conf.schema.common import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Settings,
    Share,
)


class Local(Settings):
    """A client's work in one round."""

    epochs: Count | None
    steps: Count | None
    batch_size: Count
    accumulate: Count
    lr: Annotated[float, Field(gt=0, le=1e38)]
    optimizer: Literal["sgd", "adamw"]
    momentum: BelowOne
    weight_decay: NonNegative
    clip: Positive | None
    schedule: Literal["constant", "linear", "cosine"]
    schedule_rounds: Count | None
    schedule_floor: Share
    class_weights: Literal["none", "balanced"]
    own_buffers: bool

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set either local.epochs or local.steps")
        if self.optimizer == "adamw" and self.momentum:
            raise ValueError("local.momentum is for SGD; AdamW has its own")
        return self
