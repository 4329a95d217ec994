"""`personal.*`: clients' own models."""

from typing import Annotated

from pydantic import Field

from conf.schema.common import (
    MAX_CLIENTS,
    Count,
    Settings,
)


class Personal(Settings):
    """How clients' own predictors are made and scored."""

    finetune: bool = False
    """Whether each client fine-tunes the global model on its own data before it is scored."""
    epochs: Count = 5
    """Epochs of fine-tuning, and of any other adaptation to a client's data."""
    lr: Annotated[float, Field(gt=0, le=1e38)] | None = None
    """The learning rate of that adaptation, with no schedule. With null it is `local.lr`."""
    checked: bool = False
    """Whether a client adapts at a lower rate, or not at all, where that rate would harm it."""
    new_clients: Annotated[int, Field(ge=0, le=MAX_CLIENTS)] = 0
    """How many clients the seed holds out of training. They are scored after they adapt."""
    every: Count = 10
    """Scores that need the clients' own models are taken in the evaluated rounds that are multiples
    of this, and in the last."""
