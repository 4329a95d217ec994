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
    """Passes over a client's data in each round. A short last batch is kept."""
    steps: Count | None
    """Optimiser steps in each round, in place of `local.epochs`. Setting either one clears the
    other."""
    batch_size: Count
    """Examples in a batch."""
    batch_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Limits a client's batch to this share of its rows, and at least one. With `local.steps=1`,
    small clients then do no more work than their weight in the mean is worth."""
    accumulate: Count
    """Gradient accumulation: the number of batches whose mean gradient makes one step."""
    lr: Annotated[float, Field(gt=0, le=1e38)]
    """The clients' learning rate."""
    optimizer: Literal["sgd", "adamw"]
    """The clients' optimiser, whose state starts from zero in each round. Strategies that are
    derived for SGD's steps refuse `adamw`."""
    momentum: BelowOne
    """Momentum, as in `torch.optim.SGD`. It cannot be set with `adamw`."""
    weight_decay: NonNegative
    """Weight decay, as in `torch.optim.SGD` or `AdamW`."""
    clip: Positive | None
    """Gradient clipping: the largest norm of the loss's gradient. A strategy's correction is added
    after it, and null clips nothing."""
    schedule: Literal["constant", "linear", "cosine"]
    """How the learning rate falls over the run. It changes between rounds, never within one."""
    schedule_rounds: Count | None
    """The round in which the learning rate reaches its floor. With null it is the last of
    `rounds`."""
    schedule_floor: Share
    """The last learning rate, as a share of `local.lr`."""
    class_weights: Literal["none", "balanced"]
    """`balanced` weights each class in the training loss by the inverse of its count over all
    clients."""
    own_buffers: bool
    """Whether each client keeps its own buffers, such as BatchNorm's running statistics. They are
    then never sent, so the global model keeps its initial ones."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set either local.epochs or local.steps")
        if self.optimizer == "adamw" and self.momentum:
            raise ValueError("local.momentum is for SGD; AdamW has its own")
        return self
