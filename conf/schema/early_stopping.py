"""`early_stopping.*`: ending a run that no longer improves."""

from typing import Annotated

from pydantic import Field

from conf.schema.common import (
    Count,
    Settings,
)


class EarlyStopping(Settings):
    patience: Count | None
    """End the run after this many evaluations without a new best score. With null it never ends
    early."""
    metric: Annotated[str, Field(pattern=r"^val_\w+$")] | None
    """The validation score to watch, such as `val_loss`, `val_accuracy`, `val_f1`, `val_auroc` or
    `val_personal_accuracy`. With null it follows `metric`."""
