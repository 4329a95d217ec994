"""All of a run's settings."""

from dataclasses import dataclass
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
    Off,
    ServerOpt,
)
from conf.schema.personal import Personal
from conf.schema.privacy import Privacy
from conf.schema.task import (
    TARGETS,
    AgNews,
    Corrupted,
    CustomTask,
    Digits,
    Pictures,
    Regression,
    Task,
    Tokenised,
    target_of,
)
from conf.schema.wandb import Wandb


@dataclass(frozen=True)
class DataSettings:
    """All that decides a run's training, validation and test rows."""

    task: Task
    site_column: str | None
    seed: int
    compatibility: int


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides a run's model, and how a client trains it."""

    model: Model
    task: Task
    local: Local
    seed: int
    threads: int
    precision: Precision
    compatibility: int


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
    compatibility: Literal[1, 2] = 1

    @property
    def site_column(self) -> str | None:
        return getattr(self.partition, "column", None)

    @property
    def data(self) -> DataSettings:
        return DataSettings(self.task, self.site_column, self.seed, self.compatibility)

    @property
    def training(self) -> TrainingSettings:
        return TrainingSettings(
            self.model,
            self.task,
            self.local,
            self.seed,
            self.threads,
            self.precision,
            self.compatibility,
        )

    @property
    def code_targets(self) -> list[str]:
        """The classes that decide what a run computes from its data."""
        blocks = (self.strategy, self.aggregator, self.model.model_dump())
        named = [str(block["_target_"]) for block in blocks if "_target_" in block]
        return named + [target for target in [target_of(self.task)] if target not in TARGETS]

    @property
    def is_robust(self) -> bool:
        return self.aggregator != MEAN

    @property
    def has_classes(self) -> bool:
        """For strategies written against the first release. Ask the run's Objective instead."""
        return target_of(self.task) == "class"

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

        return self
