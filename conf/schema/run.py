"""All of a run's settings."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from conf import migrations
from conf.groups import shipped
from conf.schema.clock import Clock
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
from conf.schema.egress import Egress, egress_of
from conf.schema.faults import Faults
from conf.schema.local import Local
from conf.schema.model import Model, Transformer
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
    Refit,
    ServerOpt,
)
from conf.schema.personal import Personal
from conf.schema.policy import RunPolicy
from conf.schema.privacy import Privacy
from conf.schema.task import (
    TARGETS,
    AgNews,
    Corrupted,
    CustomTask,
    Digits,
    Generate,
    Pictures,
    Regression,
    Task,
    Tokenised,
    schema_of,
    site_files_of,
    target_of,
)
from conf.schema.traits import Is
from conf.schema.wandb import Wandb


@dataclass(frozen=True)
class Part:
    """One client's rows of a partitioned data set, which it holds as a site holds its file."""

    partition: Partition
    clients: int
    seed: int
    client: int


@dataclass(frozen=True)
class DataSettings:
    """All that decides a run's training, validation and test rows."""

    task: Task
    site_column: str | None
    seed: int
    stratify: bool
    fold: int = 0
    holdout: bool = True
    part: Part | None = None
    is_site: bool = False
    """Whether these are one site's data, which may lack a column or label that a setting names."""
    revision: str | None = None
    """Of the tokenizer, where it is the pretrained model's own."""
    secret: bytes = field(default=b"", repr=False)
    """A real site's, under record-level privacy. Its digests are then keyed, and its split takes
    no notice of the labels, since one changed label would move many rows across it."""
    is_discreet: bool = False
    """Whether the model must do without needless statistics, and names that only one row has."""
    min_rows: int = 1
    """The fewest people who may stand behind anything that leaves these data."""
    person: str | None = None
    """The column that says whose row it is."""
    offered: tuple[str, ...] | None = None
    """The only columns that exist for the run, by the file's own names."""
    public_rows: int | None = None
    """With a `secret`, the number of rows that the site's operator has declared."""


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides a run's model, and how a client trains it."""

    model: Model
    task: Task
    local: Local
    seed: int
    threads: int
    precision: Precision
    probe_model: bool
    metric: str | None = None


class Config(Settings):
    """One run."""

    experiment: Annotated[str | None, Is.POOLED | Is.PER_RUN]
    """A preset: a file in `conf/experiment/` that gives several settings at once."""
    # Each strategy class brings its own schema, which lets users add theirs.
    strategy: dict[str, Any]
    """The federated algorithm: what a client does in a round, and how the server combines the
    replies."""
    aggregator: dict[str, Any] = MEAN
    """The aggregation rule, which turns the clients' updates into one. All but `mean` are robust
    rules."""
    server_opt: ServerOpt = PLAIN_STEP
    """The server optimiser, which applies the combined update to the global model."""
    codec: Codec = Off(name="none")
    """The compression of what clients send."""
    attack: Annotated[Attack, Is.PROBLEM | Is.SIMULATED] = Off(name="none")
    """A simulated attack by some of the clients."""
    refit: Refit = Off(name="none")
    """Solving for the global model's head in closed form, from sums over all clients' rows."""
    task: Annotated[Task, Is.PROBLEM]
    """The data, and what is predicted from them."""
    model: Model
    """The network. Each task has its own default."""
    partition: Annotated[Partition, Is.PROBLEM | Is.SIMULATED]
    """How a simulation divides the rows among its clients."""
    clients: Annotated[
        Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None, Is.PROBLEM | Is.SIMULATED
    ]
    """The number of clients. With null it is 10, or the number of sites under `partition=natural`,
    or every node under `flwr run`."""
    fraction: Share
    """The share of the non-empty clients that train in each round. At least one does, except under
    client-level privacy."""
    rounds: Annotated[int, Field(ge=0, le=10**9), Is.RESUMABLE]
    """The number of rounds. With 0 the initial model is saved and scored."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Is.POOLED | Is.PER_RUN]
    """Fixes the splits, the initial weights and each round's clients, whatever the strategy, so
    that runs with one seed compare in pairs."""
    fold: Annotated[int, Field(ge=0, le=4), Is.PROBLEM] = 0
    """Which fifth of the rows is the test set, where the data bring none. Runs with one seed and
    folds 0 to 4 test every row once."""
    split_seed: Annotated[Annotated[int, Field(ge=0, lt=2**63)] | None, Is.PROBLEM] = None
    """Fixes which rows are held out, in place of `seed`. The folds of one `split_seed` can then
    each train with a `seed` of their own."""
    holdout: Annotated[bool, Is.PROBLEM] = True
    """Whether rows are held out for validation and testing. With false every row trains, a test
    file's too, and the run has no scores."""
    stratify: Annotated[bool, Is.PROBLEM] = True
    """Whether your own rows are held out evenly by class and site, and not at random. The built-in
    data sets are always split at random."""
    metric: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """The one score that early stopping, the best model, sweeps and the report follow, such as
    `accuracy`, `auroc`, `f1` or `rmse`. With null it is accuracy, or RMSE for a number, and early
    stopping and the best model follow the loss."""
    init: Annotated[str | None, Is.PATH] = None
    """A run folder or a safetensors file to take the initial weights from. A run folder also gives
    its labels and scaling, and its task and model unless you choose others."""
    probe_model: bool = True
    """Whether your own model is run on sample rows, to find its head and its constant buffers. With
    false, the head is the last layer that it lists, and every buffer is sent."""
    site_effect: Annotated[Literal["intercept", "none"] | None, Is.FOR_PERSONALIZE] = None
    """Whether each site has an intercept of its own, under `strategy=newton` or in `undrift
    regress`, where for survival that is a stratum. With null a run has none, and `regress` has.
    In `undrift personalize` it refits the intercept of any model, and nothing else."""
    local: Local
    """How a client trains in a round."""
    eval_every: Annotated[Count, Is.POOLED]
    """Rounds between evaluations. The last round is always evaluated."""
    max_loss: Annotated[Positive | None, Is.OPERATIONAL]
    """The run has diverged, and stops, when the clients' median training loss is above this. Null
    turns this off, and the limit on the size of weights too."""
    early_stopping: EarlyStopping
    """Ending a run that no longer improves."""
    faults: Faults
    """What to do about clients that fail, and which failures to simulate."""
    clock: Annotated[Clock, Is.PROBLEM | Is.SIMULATED] = Clock()
    """How long simulated clients would take."""
    privacy: Privacy = Privacy()
    """Differential privacy and secure aggregation."""
    policy: Annotated[RunPolicy, Is.SIMULATED] = RunPolicy()
    """The policy of the sites in `task.sites`, and of stock nodes. Any other follows its own."""
    personal: Personal = Personal()
    """How clients' own models are made and scored."""
    wandb: Annotated[Wandb, Is.OPERATIONAL] = Wandb()
    """Logging to Weights & Biases."""
    engine: Annotated[Literal["local", "batched", "flower"], Is.OPERATIONAL | Is.SIMULATED]
    """What runs the simulation: `local` is this process, `batched` is the same with a round's
    clients trained as one computation, and `flower` is Flower's simulation engine."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS), Is.OPERATIONAL | Is.SIMULATED]
    """How many clients train at once, each in a process of its own. It does not change the
    result."""
    threads: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    """PyTorch threads for each worker. It changes the rounding."""
    device: Annotated[Device, Is.FOR_PERSONALIZE]
    """Where to train. `auto` uses a GPU if there is one."""
    precision: Literal["auto", Precision]
    """`bf16` and `fp16` use autocast, while weights and messages stay float32. With `fp16` the loss
    is scaled, and a gradient that overflows is computed again at a lower scale, so no step is
    skipped. `auto` is `bf16` for a pretrained model if every client's device has that in hardware,
    and otherwise `fp32`."""
    auto_precision: Precision | None = None
    """What `precision=auto` stands for. With null a new run decides, and stores it here."""
    write_tables: Annotated[bool, Is.OPERATIONAL] = True
    """Whether a strategy's own tables, such as Newton's coefficients, are computed and written."""
    out: Annotated[str | None, Is.PATH | Is.INCIDENTAL | Is.PER_RUN | Is.FOR_PERSONALIZE]
    """The run's folder; for a multirun or sweep, the folder that holds its runs. With null it is a
    new folder under `runs/`."""
    resume: Annotated[str | None, Is.PATH | Is.INCIDENTAL | Is.PER_RUN]
    """A run folder to go on from."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, values: Any) -> Any:
        return migrations.settings(values) if isinstance(values, dict) else values

    @property
    def strategy_title(self) -> str:
        """What to call the strategy. A user's class is stored under the name that it replaced."""
        name, target = str(self.strategy.get("name")), str(self.strategy.get("_target_"))
        is_replaced = name in shipped("strategy") and not target.startswith("strategies.")
        return target.replace(":", ".").rpartition(".")[2] if is_replaced else name

    @property
    def site_files(self) -> str | list[str] | None:
        """What `task.sites` says, where it names files."""
        return site_files_of(self.task)

    @property
    def adapts_clients(self) -> bool:
        """Whether settings give each client its own predictor, whatever the strategy's class."""
        return self.personal.finetune or self.site_effect == "intercept"

    @property
    def site_column(self) -> str | None:
        return getattr(self.partition, "column", None)

    @property
    def egress(self) -> Egress:
        return egress_of(self.privacy, bool(schema_of(self.task)), self.fraction < 1)

    @property
    def data(self) -> DataSettings:
        seed = self.seed if self.split_seed is None else self.split_seed
        data = DataSettings(
            self.task, self.site_column, seed, self.stratify, self.fold, self.holdout
        )
        if self.site_files and not self.egress.has_ledger:
            data = replace(data, min_rows=self.policy.min_rows)
        if not self.egress.shows_lone_names:
            data = replace(data, is_discreet=True)
        model, tokenizer = self.model, getattr(self.task, "tokenizer", None)
        is_own = isinstance(model, Transformer) and model.pretrained == tokenizer
        return replace(data, revision=getattr(model, "revision", None)) if is_own else data

    @property
    def training(self) -> TrainingSettings:
        return TrainingSettings(
            self.model,
            self.task,
            self.local,
            self.seed,
            self.threads,
            (self.auto_precision or "fp32") if self.precision == "auto" else self.precision,
            self.probe_model,
            self.metric,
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

    @model_validator(mode="after")
    def _model_fits_task(self) -> Self:
        task, fitting = self.task, ["linear", "mlp", "custom"]
        if isinstance(task, Generate):
            fitting = ["transformer"]
            if getattr(self.model, "train", None) == "head":
                raise ValueError("task=generate adds no head; use model.train=lora or all")
        elif isinstance(task, Tokenised):
            fitting = ["gru", "bag", "transformer", "custom"]
        elif isinstance(task, Pictures | CustomTask):
            fitting += ["lenet", "cnn", "resnet20", "resnet110", "mobilenet"]
            if isinstance(task, Pictures):
                fitting.append("transformer")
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
        if self.site_files and (task.path or self.site_column or self.partition.name != "natural"):
            other = "task.path" if task.path else "partition"
            raise ValueError(f"task.sites replaces {other}; give one or the other")
        if self.fold and not self.holdout:
            raise ValueError("fold chooses the test rows, and holdout=false has none")
        if self.site_column and isinstance(
            task, Digits | AgNews | Corrupted | Regression | CustomTask
        ):
            raise ValueError(f"task={task.name} has no named columns for partition.column")

        return self
