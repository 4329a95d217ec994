"""`personal.*`: clients' own models."""

from typing import Annotated

from pydantic import Field

from conf.schema.common import (
    MAX_CLIENTS,
    Count,
    Settings,
)
from conf.schema.traits import Is


class Personal(Settings):
    """How clients' own predictors are made and scored."""

    finetune: bool = False
    """Whether each client fine-tunes the global model on its own data before it is scored."""
    epochs: Annotated[Count, Is.FOR_PERSONALIZE] = 5
    """Epochs of fine-tuning, and of any other adaptation to a client's data."""
    lr: Annotated[Annotated[float, Field(gt=0, le=1e38)] | None, Is.FOR_PERSONALIZE] = None
    """The learning rate of that adaptation, with no schedule. With null it is `local.lr`."""
    checked: Annotated[bool, Is.FOR_PERSONALIZE] = False
    """Whether a client adapts at a lower rate, or not at all, where that rate would harm it."""
    new_clients: Annotated[int, Field(ge=0, le=MAX_CLIENTS), Is.PROBLEM | Is.SIMULATED] = 0
    """How many clients the seed holds out of training. They are scored after they adapt."""
    every: Annotated[Count, Is.POOLED] = 10
    """Scores that need the clients' own models are taken in the evaluated rounds that are multiples
    of this, and in the last."""
