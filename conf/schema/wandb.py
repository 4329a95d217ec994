"""`wandb.*`: logging to Weights & Biases."""

from typing import Literal

from conf.schema.common import (
    Settings,
    Title,
)


class Wandb(Settings):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Title = "undrift"
    entity: Title | None = None
    group: Title | None = None
