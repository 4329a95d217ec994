"""The type and range of every setting. Defaults and meanings are in the YAML beside this file.

Stored runs are read through this schema, so a key added after a release needs a default here
that keeps the old behaviour.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_CLIENTS = 100_000
MAX_WORKERS = 1024
MAX_WIDTH = 16_384

Count = Annotated[int, Field(ge=1, le=10**9)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]


class Settings(BaseModel):
    """A frozen block of settings that refuses unknown keys and loosely typed values."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class _Task(Settings):
    path: str | None
    validation: BelowOne


class Digits(_Task):
    name: Literal["digits"]


class AgNews(_Task):
    name: Literal["ag_news"]
    tokenizer: str
    max_tokens: Annotated[int, Field(ge=3, le=4096)]


class Linear(Settings):
    name: Literal["linear"]


class Mlp(Settings):
    name: Literal["mlp"]
    hidden: Width


class _TextModel(Settings):
    embedding: Width
    embedding_scale: Positive


class Bag(_TextModel):
    name: Literal["bag"]


class Gru(_TextModel):
    name: Literal["gru"]
    hidden: Width


class Iid(Settings):
    name: Literal["iid"]


class Dirichlet(Settings):
    name: Literal["dirichlet"]
    alpha: Annotated[float, Field(gt=0, le=1e9)]


Task = Annotated[Digits | AgNews, Field(discriminator="name")]
Model = Annotated[Linear | Mlp | Bag | Gru, Field(discriminator="name")]
Partition = Annotated[Iid | Dirichlet, Field(discriminator="name")]


class Local(Settings):
    """A client's work in one round."""

    epochs: Count | None
    steps: Count | None
    batch_size: Count
    accumulate: Count
    lr: Annotated[float, Field(gt=0, le=1e38)]
    momentum: BelowOne
    weight_decay: NonNegative
    clip: Positive | None
    schedule: Literal["constant", "linear", "cosine"]
    schedule_rounds: Count | None
    schedule_floor: Share

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set either local.epochs or local.steps")
        return self


class Faults(Settings):
    """What to do about clients that fail, and which failures to simulate."""

    timeout: Positive
    connect_timeout: Positive
    min_replies: Count
    lost_state: Literal["stop", "reset"]
    dropout: BelowOne
    stragglers: Annotated[float, Field(ge=0, le=1)]
    straggler_work: Share
    keep_stragglers: bool


class EarlyStopping(Settings):
    patience: Count | None
    metric: Literal["val_loss", "val_accuracy", "val_f1"]


class Config(Settings):
    """One run."""

    experiment: str | None
    # Each strategy class brings its own schema, which lets users add theirs.
    strategy: dict[str, Any]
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
    engine: Literal["local", "flower"]
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    threads: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    device: Device
    precision: Precision
    out: str | None
    resume: str | None

    @model_validator(mode="after")
    def _model_fits_task(self) -> Self:
        has_text = isinstance(self.task, AgNews)
        if has_text != isinstance(self.model, _TextModel):
            fitting = "gru or model=bag" if has_text else "linear or model=mlp"
            raise ValueError(
                f"model={self.model.name} cannot read task={self.task.name}; use model={fitting}"
            )
        return self
