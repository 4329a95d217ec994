"""`early_stopping.*`: ending a run that no longer improves."""

from typing import Literal

from conf.schema.common import (
    Count,
    Settings,
)


class EarlyStopping(Settings):
    patience: Count | None
    metric: Literal["val_loss", "val_accuracy", "val_f1", "val_auroc", "val_personal_accuracy"]
