"""`wandb.*`: logging to Weights & Biases."""

from typing import Annotated, Literal

from conf.schema.common import (
    Settings,
    Title,
)
from conf.schema.traits import Is


class Wandb(Settings):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Whether to log, and whether to send the log. With no key or no network, `online` falls back
    to `offline`."""
    project: Title = "undrift"
    """The wandb project."""
    entity: Title | None = None
    """The wandb user or team. With null it is your default one."""
    group: Annotated[Title | None, Is.PER_RUN] = None
    """The wandb group. With null it is the folder of the multirun or sweep, if there is one."""
