"""The type and range of every setting. Defaults and meanings are in the YAML beside this file.

Stored runs are read through this schema, so a key added after a release needs a default here
that keeps the old behaviour.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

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


class Custom(Settings):
    """Names a user's own code. Every other key is passed to it."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    name: Literal["custom"]
    target_: str = Field(alias="_target_")


def is_hub_id(path: str) -> bool:
    """Tell OWNER/NAME from a path, which composing has made absolute."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path))


# Hydra reads a column called 2024 as a number, and one name is as good as a list of one.
Title = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Titles = Annotated[list[Title], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
Target = Literal["class", "number"]


class _Task(Settings):
    path: str | None
    validation: BelowOne


class Tokenised(_Task):
    tokenizer: str
    max_tokens: Annotated[int, Field(ge=3, le=4096)]


class Pictures(_Task):
    name: str
    augment: Literal["none", "crop", "crop_flip"]
    center: bool


class UsersData(_Task):
    path: str
    subset: str | None
    label: Title
    target: Target
    group: Title | None
    standardize: bool


class Digits(_Task):
    name: Literal["digits"]


class AgNews(Tokenised):
    name: Literal["ag_news"]


class ImageBenchmark(Pictures):
    name: Literal["mnist", "fashion_mnist", "emnist", "svhn", "cifar10", "cifar100"]


class Corrupted(Pictures):
    name: Literal["cifar100_c"]
    severity: Annotated[int, Field(ge=1, le=5)]
    held_out: Annotated[int, Field(ge=0, le=9)]


class Regression(_Task):
    name: Literal["regression"]
    path: None
    sites: Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
    heterogeneity: Annotated[float, Field(ge=0, le=1e6)]


class Text(UsersData, Tokenised):
    name: Literal["text"]
    text: Annotated[Titles, Field(min_length=1)]
    decimal: Literal["auto", "point", "comma"]


class Table(UsersData):
    name: Literal["table"]
    ignore: Titles
    categories: Titles
    decimal: Literal["auto", "point", "comma"]


class Image(UsersData, Pictures):
    name: Literal["image"]
    image: Title
    size: Annotated[int, Field(ge=1, le=512)]
    channels: Literal[1, 3]


class CustomTask(Custom):
    path: str | None
    validation: BelowOne
    target: Target


class Linear(Settings):
    name: Literal["linear"]


class Mlp(Settings):
    name: Literal["mlp"]
    hidden: Width


class _Embedded(Settings):
    embedding: Width
    embedding_scale: Positive


class Bag(_Embedded):
    name: Literal["bag"]


class Gru(_Embedded):
    name: Literal["gru"]
    hidden: Width


class Convolutional(Settings):
    name: Literal["lenet", "cnn", "resnet20", "resnet110", "mobilenet"]
    norm: Literal["none", "batch", "group"]


class Transformer(Settings):
    name: Literal["transformer"]
    pretrained: str
    train: Literal["all", "head", "lora"]
    lora_rank: Annotated[int, Field(ge=1, le=1024)]


class CustomModel(Custom):
    pass


Alpha = Annotated[float, Field(gt=0, le=1e9)]
PerClient = Annotated[int, Field(ge=1, le=10_000)]


class Iid(Settings):
    name: Literal["iid"]


class Dirichlet(Settings):
    name: Literal["dirichlet"]
    alpha: Alpha
    balanced: bool


class Quantity(Settings):
    name: Literal["quantity"]
    alpha: Alpha


class Classes(Settings):
    name: Literal["classes"]
    per_client: PerClient


class Shards(Settings):
    name: Literal["shards"]
    per_client: PerClient


class Length(Settings):
    name: Literal["length"]


class Natural(Settings):
    name: Literal["natural"]
    column: Title | None


class CustomPartition(Custom):
    column: Title | None


Task = Annotated[
    Digits | AgNews | ImageBenchmark | Corrupted | Regression | Text | Table | Image | CustomTask,
    Field(discriminator="name"),
]
Model = Annotated[
    Linear | Mlp | Bag | Gru | Convolutional | Transformer | CustomModel,
    Field(discriminator="name"),
]
Partition = Annotated[
    Iid | Dirichlet | Quantity | Classes | Shards | Length | Natural | CustomPartition,
    Field(discriminator="name"),
]


class ServerSgd(Settings):
    name: Literal["sgd"]
    lr: Positive


class ServerMomentum(Settings):
    name: Literal["momentum"]
    lr: Positive
    beta: BelowOne


class ServerAdagrad(Settings):
    name: Literal["adagrad"]
    lr: Positive
    tau: Positive


class ServerAdam(Settings):
    name: Literal["adam", "yogi"]
    lr: Positive
    beta1: BelowOne
    beta2: BelowOne
    tau: Positive


class Off(Settings):
    name: Literal["none"]


class Quantize(Settings):
    name: Literal["quantize"]
    bits: Annotated[int, Field(ge=2, le=16)]


class Sparsify(Settings):
    name: Literal["topk", "randk"]
    ratio: Share


class LabelFlip(Settings):
    name: Literal["label_flip"]
    fraction: BelowOne


class UpdateAttack(Settings):
    name: Literal["sign_flip", "gaussian", "lie"]
    fraction: BelowOne
    scale: Annotated[float, Field(gt=0, le=1e9)]


ServerOpt = Annotated[
    ServerSgd | ServerMomentum | ServerAdagrad | ServerAdam, Field(discriminator="name")
]
Codec = Annotated[Off | Quantize | Sparsify, Field(discriminator="name")]
Attack = Annotated[Off | LabelFlip | UpdateAttack, Field(discriminator="name")]
MEAN = {"name": "mean", "_target_": "strategies.parts.aggregator.Mean"}
PLAIN_STEP = ServerSgd(name="sgd", lr=1.0)


class Privacy(Settings):
    noise: Annotated[float, Field(ge=0.01, le=1e6)] | None = None
    clip: Annotated[float, Field(gt=0, le=1e9)] = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_epsilon: Positive | None = None
    secure_aggregation: bool = False
    secure_range: Annotated[float, Field(ge=1, le=1e9)] = 64.0

    @property
    def is_on(self) -> bool:
        return self.noise is not None or self.secure_aggregation

    @model_validator(mode="after")
    def _has_noise_to_count(self) -> Self:
        if self.noise is None and (self.max_epsilon or self.clip != 1):
            raise ValueError("privacy.clip and privacy.max_epsilon need privacy.noise")
        return self


class Personal(Settings):
    """How clients' own predictors are made and scored."""

    finetune: bool = False
    epochs: Count = 5
    lr: Annotated[float, Field(gt=0, le=1e38)] | None = None
    new_clients: Annotated[int, Field(ge=0, le=MAX_CLIENTS)] = 0
    every: Count = 10


class Wandb(Settings):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Title = "undrift"
    entity: Title | None = None
    group: Title | None = None


class Local(Settings):
    """A client's work in one round."""

    epochs: Count | None
    steps: Count | None
    batch_size: Count
    accumulate: Count
    lr: Annotated[float, Field(gt=0, le=1e38)]
    optimizer: Literal["sgd", "adamw"]
    momentum: BelowOne
    weight_decay: NonNegative
    clip: Positive | None
    schedule: Literal["constant", "linear", "cosine"]
    schedule_rounds: Count | None
    schedule_floor: Share
    class_weights: Literal["none", "balanced"]
    own_buffers: bool

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set either local.epochs or local.steps")
        if self.optimizer == "adamw" and self.momentum:
            raise ValueError("local.momentum is for SGD; AdamW has its own")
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
    metric: Literal["val_loss", "val_accuracy", "val_f1", "val_auroc", "val_personal_accuracy"]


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
