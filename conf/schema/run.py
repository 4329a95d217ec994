"""All of a run's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from conf.schema.common import (
    MAX_CLIENTS,
    MAX_WORKERS,
    Count,
    Device,
    Positive,
    Precision,
    Settings,
    Share,
)
from conf.schema.early_stopping import EarlyStopping
from conf.schema.faults import Faults
from conf.schema.local import Local
from conf.schema.model import Model
from conf.schema.partition import (
    Length,
    Partition,
)
from conf.schema.parts import (
    MEAN,
    PLAIN_STEP,
    Attack,
    Codec,
    LabelFlip,
    Off,
    ServerOpt,
)
from conf.schema.personal import Personal
from conf.schema.privacy import Privacy
from conf.schema.task import (
    AgNews,
    Corrupted,
    CustomTask,
    Digits,
    Pictures,
    Regression,
    Task,
    Tokenised,
)
from conf.schema.wandb import Wandb


class Config(Settings):
    """One run."""

    experiment: str | None
    # Each strategy class brings its own schema, which lets users add theirs.
    strategy: dict[str, Any]
    aggregator: dict[str, Any] = MEAN
    server_opt: ServerOpt = PLAIN_STEP
    codec: Codec = Off(name="none")
    attack: Attack = Off(name="none")
    task: Task
    model: Model
    partition: Partition
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None
    fraction: Share
    rounds: Annotated[int, Field(ge=0, le=10**9)]
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    local: Local
    eval_every: Count
    max_loss: Positive | None
    early_stopping: EarlyStopping
    faults: Faults
    privacy: Privacy = Privacy()
    personal: Personal = Personal()
    wandb: Wandb = Wandb()
    engine: Literal["local", "flower"]
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    threads: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    device: Device
    precision: Precision
    out: str | None
    resume: str | None

    @property
    def site_column(self) -> str | None:
        return getattr(self.partition, "column", None)

    @property
    def is_robust(self) -> bool:
        return self.aggregator != MEAN

    @property
    def has_classes(self) -> bool:
        return (
            not isinstance(self.task, Regression) and getattr(self.task, "target", "") != "number"
        )

    @model_validator(mode="after")
    def _model_fits_task(self) -> Self:
        task, fitting = self.task, ["linear", "mlp", "custom"]
        if isinstance(task, Tokenised):
            fitting = ["gru", "bag", "transformer", "custom"]
        elif isinstance(task, Pictures | CustomTask):
            fitting += ["lenet", "cnn", "resnet20", "resnet110", "mobilenet"]
        elif isinstance(task, Regression):
            fitting = ["linear"]
        if self.model.name not in fitting:
            raise ValueError(
                f"model={self.model.name} cannot read task={task.name}; use {', '.join(fitting)}"
            )
        return self

    @model_validator(mode="after")
    def _settings_fit_task(self) -> Self:
        task = self.task
        if isinstance(self.partition, Length) and not isinstance(task, Tokenised):
            raise ValueError(f"partition=length needs text, which task={task.name} is not")
        if self.site_column and isinstance(
            task, Digits | AgNews | Corrupted | Regression | CustomTask
        ):
            raise ValueError(f"task={task.name} has no named columns for partition.column")
        if not self.has_classes:
            if isinstance(self.attack, LabelFlip):
                raise ValueError("attack=label_flip needs classes, but the target is a number")
            if self.local.class_weights != "none":
                raise ValueError("local.class_weights needs classes, but the target is a number")
            if self.early_stopping.metric != "val_loss":
                raise ValueError("with a number as the target, early_stopping.metric is val_loss")
        return self
