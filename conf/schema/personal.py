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
    epochs: Count = 5
    lr: Annotated[float, Field(gt=0, le=1e38)] | None = None
    new_clients: Annotated[int, Field(ge=0, le=MAX_CLIENTS)] = 0
    every: Count = 10
