"""`task.*`: which data a run reads, and what it predicts."""

import codecs
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from conf.schema.common import (
    MAX_SITES,
    MAX_WIDTH,
    BelowOne,
    Custom,
    Positive,
    Settings,
    Title,
    Titles,
)
from conf.schema.public import Facts, Schema, parsed, plain
from conf.schema.rules import Rules, parsed_rules
from conf.schema.traits import Is


def is_hub_id(path: str) -> bool:
    """Tell OWNER/NAME from a path, which composing has made absolute."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path))


_CHOSEN = ("class", "number", "labels", "survival")
TARGETS = (*_CHOSEN, "series", "generate")
"""Those that ship. The last two come with their tasks."""


def _known_target(target: str) -> str:
    if target not in _CHOSEN and not re.fullmatch(r"\w+([.:]\w+)+", target):
        raise ValueError(
            f"task.target={target} should be {', '.join(_CHOSEN)}, or an Objective's MODULE.CLASS"
        )
    return target


Target = Annotated[str, AfterValidator(_known_target)]
SomeTitles = Annotated[Titles, Field(min_length=1)]
Times = Annotated[
    list[Positive],
    Field(min_length=1, max_length=1000),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]
DataPath = Annotated[str | None, Is.PATH | Is.OPERATIONAL | Is.SIMULATED | Is.AFTER_CACHE]
SiteFiles = Annotated[
    str | Annotated[list[str], Field(min_length=1)] | None, Is.PATH | Is.OPERATIONAL | Is.SIMULATED
]


def _known_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise ValueError(
            f"task.encoding={name} is not a known encoding, such as cp1251 or shift_jis"
        ) from None
    return name


def _given(label: object) -> object:
    if label == []:
        raise ValueError("task.label needs a value")
    return label


class _Task(Settings):
    path: DataPath
    """A file or folder with a local copy of the data. With null they come from the Hugging Face
    hub, or for `digits` from scikit-learn."""
    validation: Annotated[BelowOne, Is.AFTER_CACHE]
    """The share of the training rows that is held out for validation."""


class _FromFiles(_Task):
    sites: SiteFiles = None
    """A folder, a pattern such as `data/*.csv`, or a list: each file or subfolder is one site,
    named by its stem. It replaces `task.path` and `partition`."""


class Tokenised(_FromFiles):
    tokenizer: Annotated[str, Is.PATH | Is.OPERATIONAL]
    """A Hugging Face hub id, or a folder with `tokenizer.json` and `tokenizer_config.json`."""
    max_tokens: Annotated[int, Field(ge=3, le=4096)]
    """Longer texts are cut to this many tokens."""


class Pictures(_FromFiles):
    name: str
    augment: Annotated[Literal["none", "crop", "crop_flip"], Is.AFTER_CACHE]
    """Data augmentation in training. `crop` shifts an image by up to an eighth of its size, and
    `crop_flip` also mirrors it."""
    center: Annotated[bool, Is.AFTER_CACHE | Is.ENCODING]
    """Whether pixels are scaled to [-1, 1], and not to [0, 1]."""


class OwnFiles(_FromFiles):
    path: DataPath
    """Your data: a file, a folder or a Hugging Face hub id."""
    subset: str | None
    """The subset of a hub data set, if it needs one."""
    group: Annotated[Title | None, Is.TEXT]
    """A column, such as a family or a ward, whose rows stay together when rows are held out or
    dealt to clients."""
    time: Annotated[Title | None, Is.TEXT] = None
    """A column of dates or numbers, by which the last rows are held out. It is no feature."""

    @property
    def labels(self) -> list[str]:
        """The columns to predict. For survival they are the event's, and then the duration's."""
        label = getattr(self, "label", None) or []
        labels, duration = (
            label if isinstance(label, list) else [label],
            getattr(self, "duration", None),
        )
        return [*labels, duration] if duration else labels


class _Screened(OwnFiles):
    accept: Annotated[Titles, Is.TEXT | Is.OPERATIONAL] = []  # noqa: RUF012
    """Columns whose difference between sites, or likeness to the label, is real, so that they do
    not stop the run; `all` is every one. A column named here is also not taken for a row number, a
    date or an id that repeats."""

    def accepts(self, title: str, by_name: bool = False) -> bool:
        accepted = {*map(plain, self.accept)}
        return plain(title) in accepted or ("all" in accepted and not by_name)


class UsersData(_Screened):
    model_config = ConfigDict(serialize_by_alias=True)

    label: Annotated[Title | list[Title] | None, BeforeValidator(_given), Is.TEXT]
    """The column to predict, or for survival the one that says whether the event happened. It may
    be a list: of columns of 0 and 1 for `task.target=labels`, or of several numbers. `undrift
    describe` needs none for a table."""
    target: Annotated[Target, Is.ENCODING]
    """What is predicted: `class` classifies, `number` regresses, `labels` gives a row any number of
    labels, `survival` is the time to an event, and `MODULE.CLASS` names your own Objective."""
    duration: Annotated[Title | None, Is.TEXT] = None
    """For `task.target=survival`: the column of times to the event, or to censoring."""
    risk_by: Annotated[Times | None, Is.FOR_PREDICT | Is.AFTER_CACHE] = None
    """For `task.target=survival`: the time, or list of times, by which the risk is predicted.
    `c_index` ranks rows by the first. With null it is about the mean duration."""
    standardize: Annotated[bool, Is.AFTER_CACHE | Is.ENCODING]
    """Whether a table's numeric features, and a numeric target, are scaled to mean 0 and standard
    deviation 1."""
    positive: Annotated[SomeTitles | None, Is.TEXT | Is.FOR_PREDICT] = None
    """The label, or list of labels, that is the event. All others become the other class."""
    id: Annotated[Title | None, Is.TEXT | Is.FOR_PREDICT] = None
    """A column that is no feature, and is copied to the predictions. Rows that share an id stay
    together, as those of a `task.group` do."""
    # Under another name, since pydantic's classes have a `schema` of their own.
    schema_: Annotated[str | None, Is.TEXT] = Field(default=None, alias="schema")
    """A YAML file of public ranges, categories and labels, from which the run scales and encodes
    without asking the data. Its columns are a table's features."""

    @property
    def public(self) -> Schema | None:
        """What `task.schema` holds."""
        return None if self.schema_ is None else parsed(self.schema_)

    @property
    def label_facts(self) -> Facts | None:
        """The schema's `labels`, or else its entry for the label's column."""
        if not self.public or self.public.labels or len(self.labels) != 1:
            return self.public.labels if self.public else None
        columns = {plain(title): facts for title, facts in self.public.columns.items()}
        return columns.get(plain(self.labels[0]))

    @model_validator(mode="after")
    def _schema_fits(self) -> Self:
        titles = {*map(plain, self.public.columns if self.public else ())}
        if not isinstance(self, Table) and titles - {*map(plain, self.labels)}:
            raise ValueError("task.schema has columns, which are for task=table; keep its labels")
        return self

    @model_validator(mode="after")
    def _has_label(self) -> Self:
        if not (self.label or (isinstance(self, Table) and self.target == "class")):
            raise ValueError("task.label needs a value")
        if self.positive and not self.label:
            raise ValueError("task.positive needs task.label")
        return self

    @model_validator(mode="after")
    def _event_is_a_class(self) -> Self:
        if self.positive and self.target in ("number", "labels"):
            raise ValueError(f"task.positive names a class, but task.target={self.target} has none")
        return self

    @model_validator(mode="after")
    def _duration_fits(self) -> Self:
        if self.risk_by and not self.duration:
            raise ValueError("task.risk_by needs task.target=survival and task.duration")
        if self.duration and (len(self.labels) > 2 or len({*map(plain, self.labels)}) < 2):
            raise ValueError("with task.duration, task.label is one other column: the event's")
        return self


class _Delimited(OwnFiles):
    columns: Annotated[SomeTitles | None, Is.TEXT | Is.FILE_FORMAT] = None
    """The names of the columns, for files with no header."""
    encoding: Annotated[
        Annotated[Title, AfterValidator(_known_encoding)] | None, Is.FILE_FORMAT
    ] = None
    """The encoding of text that is not UTF-8, UTF-16 or Windows-1252, such as `cp1251`."""

    @model_validator(mode="after")
    def _columns_differ(self) -> Self:
        names = [*map(plain, self.columns or ())]
        if len(names) == 1:
            raise ValueError("task.columns needs a name for every column, as in [age,sex,label]")
        for name in (name for place, name in enumerate(names) if name in names[:place]):
            raise ValueError(f"task.columns has '{name}' twice")
        for label in self.labels if names else ():
            if plain(label) not in names:
                raise ValueError(f"task.label={label} is not among task.columns")
        return self


class _WithNumbers(_Delimited):
    decimal: Annotated[Literal["auto", "point", "comma"], Is.FILE_FORMAT]
    """The decimal mark of the file's numbers. `auto` works it out from the cells, and stops if they
    are ambiguous."""
    missing: Annotated[Titles | None, Is.TEXT | Is.FILE_FORMAT] = None
    """What marks a missing value, besides an empty cell, such as `[?,-9]`. With null it is `NA`,
    `NULL`, `?` and the like."""
    harmonize: Annotated[str | None, Is.TEXT | Is.FILE_FORMAT] = None
    """A YAML file of rules that make the sites' files agree: `rename`, `missing`, `recode` and
    `scale`, for each site or for `all`. The run and its model keep a copy."""

    @model_validator(mode="after")
    def _rules_keep_people_apart(self) -> Self:
        rules = parsed_rules(self.harmonize or "{}")
        changed = {plain(title) for steps in rules.blocks.values() for title in steps.columns}
        for setting in ("id", "group"):
            if (title := getattr(self, setting, None)) and plain(title) in changed:
                raise ValueError(f"task.harmonize may rename task.{setting}, but not change it")
        return self


class Columnar(UsersData, _WithNumbers):
    pass


class Digits(_FromFiles):
    name: Literal["digits"]


class AgNews(Tokenised):
    name: Literal["ag_news"]


class ImageBenchmark(Pictures):
    name: Literal["mnist", "fashion_mnist", "emnist", "svhn", "cifar10", "cifar100"]


class Corrupted(Pictures):
    name: Literal["cifar100_c"]
    severity: Annotated[int, Field(ge=1, le=5)]
    """How strongly the images are corrupted."""
    held_out: Annotated[int, Field(ge=0, le=9)]
    """How many of the ten kinds of corruption no client trains on."""


class Regression(_Task):
    name: Literal["regression"]
    path: None
    """Unused, since these data are generated from the seed."""
    sites: Annotated[int, Field(ge=1, le=MAX_SITES)]
    """The number of sites, each with 60 rows."""
    heterogeneity: Annotated[float, Field(ge=0, le=1e6)]
    """How far the sites' inputs are shifted from each other."""


class Text(Columnar, Tokenised):
    name: Literal["text"]
    text: Annotated[Titles, Field(min_length=1), Is.TEXT | Is.FOR_PREDICT]
    """The column that holds the text, or a list of columns to join."""


class Table(Columnar):
    name: Literal["table"]
    use: Annotated[SomeTitles | None, Is.TEXT] = None
    """The columns that are features, such as `[age,sex]`. With null it is every column that has no
    other role and is not in `task.ignore`."""
    ignore: Annotated[Titles, Is.TEXT]
    """Columns that are not features, such as `[id,date]`."""
    categories: Annotated[Titles, Is.TEXT]
    """Columns to one-hot encode although they hold numbers."""
    indicators: Annotated[bool | Titles, Is.TEXT] = False
    """Columns that get one more feature, which is 1 where the cell is missing. `true` is all of
    them."""
    skip_unreadable: bool = False
    """Leave out a column of free text, or of numbers mixed with text, in place of stopping.
    `describe` does so unless `task.use` names the columns."""

    def uses(self, title: str) -> bool:
        """Whether `task.use` lets a column be a feature."""
        return self.use is None or plain(title) in map(plain, self.use)

    @model_validator(mode="after")
    def _features_have_no_other_role(self) -> Self:
        roles = [(role, getattr(self, role)) for role in ("duration", "id", "group", "time")]
        for setting, title in [*roles, *(("label", title) for title in self.labels)]:
            if self.use and title and self.uses(title):
                raise ValueError(f"task.use has '{title}', which as task.{setting} is no feature")
        return self


class Series(_Screened, _WithNumbers):
    name: Literal["series"]
    label: Annotated[Title, Is.TEXT]
    """The column of numbers to forecast."""
    time: Annotated[Title, Is.TEXT]
    """The column of dates or numbers that orders the rows. The last rows are held out."""
    group: Annotated[Title | None, Is.TEXT]
    """A column that names each row's series, if a file has several."""
    features: Annotated[Titles, Is.TEXT]
    """Other columns whose past values the model reads too."""
    window: Annotated[int, Field(ge=1, le=MAX_WIDTH)]
    """How many past steps the model reads."""
    horizon: Annotated[int, Field(ge=1, le=MAX_WIDTH)]
    """How many steps it forecasts."""
    standardize: Annotated[bool, Is.AFTER_CACHE | Is.ENCODING]
    """Whether the series and its features are scaled to mean 0 and standard deviation 1."""


class Generate(_Screened, _Delimited, Tokenised):
    name: Literal["generate"]
    text: Annotated[SomeTitles | None, Is.TEXT | Is.FOR_PREDICT]
    """The column of plain text to learn, or a list of columns to join."""
    prompt: Annotated[SomeTitles | None, Is.TEXT | Is.FOR_PREDICT]
    """The column of prompts, or a list of columns to join. A name may go on into a JSON cell, as
    `instances.0.input` does."""
    response: Annotated[Title | None, Is.TEXT]
    """The column of responses. Only their tokens are learnt."""
    messages: Annotated[Title | None, Is.TEXT | Is.FOR_PREDICT]
    """The column of chats, each a list of messages with a `role` and a `content`. Only the
    assistant's tokens are learnt."""
    id: Annotated[Title | None, Is.TEXT | Is.FOR_PREDICT]
    """A column that is copied to the predictions. Rows that share an id stay together, as those of
    a `task.group` do."""
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_WIDTH), Is.AFTER_CACHE | Is.FOR_PREDICT]
    """The most tokens that `undrift predict` writes for a prompt."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.response and not self.prompt:
            raise ValueError("task.response needs task.prompt")
        if sum(map(bool, (self.text, self.prompt, self.messages))) > 1:
            raise ValueError("give only one of task.text, task.prompt and task.messages")
        return self


class Image(UsersData, Pictures):
    name: Literal["image"]
    image: Annotated[Title, Is.TEXT]
    """The column that holds the images, in Parquet or on the hub."""
    size: Annotated[int, Field(ge=1, le=512)]
    """Images are resized to a square of this many pixels a side."""
    channels: Literal[1, 3]
    """1 for grey images, 3 for colour."""


class CustomTask(Custom):
    path: DataPath
    """Passed to your function as `path`, if it is set."""
    # Stored under another name, since a loader may have a parameter called `sites`.
    sites_: SiteFiles = Field(default=None, alias="_sites_")
    """A folder, a pattern such as `data/*.csv`, or a list: each file or subfolder is one site,
    named by its stem. It replaces `task.path` and `partition`."""
    validation: Annotated[BelowOne, Is.AFTER_CACHE]
    """The share of the training rows that is held out for validation."""
    target: Annotated[Target, Is.ENCODING]
    """What is predicted: `class` classifies, `number` regresses, `labels` gives a row any number of
    labels, and `MODULE.CLASS` names an Objective of your own."""


Task = Annotated[
    Digits
    | AgNews
    | ImageBenchmark
    | Corrupted
    | Regression
    | Text
    | Table
    | Image
    | Series
    | Generate
    | CustomTask,
    Field(discriminator="name"),
]


def target_of(task: Task) -> str:
    if isinstance(task, Series | Generate):
        return task.name
    return getattr(task, "target", "number" if isinstance(task, Regression) else "class")


def schema_of(task: Task) -> Schema | None:
    return task.public if isinstance(task, UsersData) else None


def rules_of(task: Task) -> Rules:
    return parsed_rules((task.harmonize if isinstance(task, _WithNumbers) else None) or "{}")


def with_rules_of(task: Task, site: str) -> Task:
    """Return the task with only those of `task.harmonize`'s rules that are for this site."""
    if not (rules := rules_of(task)).sites:
        return task
    return task.model_copy(update={"harmonize": rules.for_site(site).text()})


def site_files_of(task: Task) -> str | list[str] | None:
    if isinstance(task, Regression):
        return None
    return task.sites_ if isinstance(task, CustomTask) else task.sites


def with_path(task: Task, path: str | None) -> Task:
    """Return the task as one site sees it."""
    if isinstance(task, Regression):
        return task
    return task.model_copy(
        update={"path": path, "sites_" if isinstance(task, CustomTask) else "sites": None}
    )
