"""`early_stopping.*`: ending a run that no longer improves."""

from typing import Annotated

from pydantic import Field

from conf.schema.common import (
    Count,
    Settings,
)


class EarlyStopping(Settings):
    patience: Count | None
    metric: Annotated[str, Field(pattern=r"^val_\w+$")]
