"""What a model needs to know of its data, and what all clients must agree on."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field

from conf.errors import BadInputError
from conf.schema import Settings

OTHER = "other"
"""Stands for the categories, or labels, that too few people share for any site to name them."""


class Notation(Settings):
    """How training's file wrote a column of numbers, so that new rows are read in the same way."""

    decimal: Literal["point", "comma"] = "point"
    marks: str = ""
    """Which of the point and the comma it used."""
    delimiter: str = ""
    unit: str = ""


class Column(Settings):
    """A table's column, summarised without its rows."""

    name: str
    categories: list[str] | None = None
    """None for a column of numbers."""
    count: int = 0
    """Cells that are not empty."""
    mean: float = 0.0
    sd: float = 0.0
    title: str = ""
    """Its name as the file types it."""
    notation: Notation | None = None
    has_indicator: bool = False
    """Whether one more feature follows its own, which is 1 where it is missing."""
    may_be_missing: bool = True
    """False if every training row had a value. Its indicator has learnt nothing, so it stays 0."""
    bounds: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """From `task.schema`, which also gives the mean and deviation. Numbers are clipped to it."""
    shares: list[float] | None = None
    """Of each category in training, which an unknown cell gets in place of a 1. Empty where they
    are not known, and so equal. None in run formats 1 and 2, where such a cell is all zeros."""
    is_folded: bool = Field(default=False, exclude_if=lambda is_folded: not is_folded)
    """Whether its last category is `OTHER`, which then holds every value that it does not list."""

    cased: list[str] = Field(default=[], exclude_if=lambda names: not names)
    """Those of the categories that were typed with capitals, as they were typed."""

    @property
    def shown(self) -> list[str]:
        """The categories as a reader should see them. They are matched in lower case."""
        cased = {name.lower(): name for name in reversed(self.cased)}
        return [cased.get(name, name) for name in self.categories or []]

    def with_case(self, names: Iterable[str]) -> Self:
        """Keep the first in order of the `names` for each category, and none for any other."""
        shown = self.model_copy(update={"cased": sorted(names)}).shown
        return self.model_copy(update={"cased": [name for name in shown if name != name.lower()]})

    @property
    def other(self) -> int | None:
        """The code of a value that it does not list. None takes it as missing."""
        return len(self.categories) - 1 if self.is_folded and self.categories else None

    @property
    def has_untrained_other(self) -> bool:
        """Whether `OTHER` is itself too small at every site, so that it counts as missing."""
        return self.is_folded and bool(self.shares) and not self.mix[-1]

    def folded(self) -> Self:
        names = [name for name in self.categories or [] if name != OTHER]
        return self.model_copy(update={"categories": [*names, OTHER], "is_folded": True})

    def unfolded(self) -> Self:
        names = self.categories and [name for name in self.categories if name != OTHER]
        return self.model_copy(update={"categories": names, "is_folded": False})

    @property
    def width(self) -> int:
        return (1 if self.categories is None else len(self.categories)) + self.has_indicator

    @property
    def mix(self) -> list[float]:
        """The one-hot features of a cell whose category is unknown."""
        count = len(self.categories or [])
        return self.shares or [0.0 if self.shares is None else 1 / count for _ in range(count)]

    @property
    def is_binary(self) -> bool:
        """Whether training saw only 0 and 1, which its mean and deviation tell."""
        if self.bounds:
            return self.bounds == [0, 1]
        return math.isclose(self.sd**2, self.mean * (1 - self.mean), abs_tol=1e-9)

    def without_moments(self, count: int = 0) -> Self:
        shares: list[float] | None = None if self.categories is None else []
        moments = {"count": count, "mean": 0.0, "sd": 0.0, "may_be_missing": True}
        return self.model_copy(update=moments | {"shares": shares}).with_case(self.cased)

    def without_statistics(self) -> Self:
        """Return what a site tells of it at first, where `count` says only if any cell is full."""
        return self.without_moments(min(1, self.count))


class Origin(Settings):
    """The pretrained model as a run first found it."""

    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")] | None = None
    """Its commit on the hub. None for a folder."""
    digest: str = ""
    """Of its frozen weights. Empty where `init` replaces them."""
    pooling: Literal["mean", "cls"] = "cls"
    image_size: Annotated[int, Field(ge=0, le=4096)] = 0
    mean: list[float] = []  # noqa: RUF012
    std: list[float] = []  # noqa: RUF012
    stop_tokens: list[int] = []  # noqa: RUF012
    keeps_output: bool = False
    """Whether LoRA leaves alone a language model's own output layer, as it does the body."""


class Signature(Settings):
    classes: list[str]
    """Empty where the target is a number."""
    shape: list[int]
    """Of one example; for text, the size of the vocabulary."""
    encoding: str = ""
    """A digest of the tokenizer, if there is one."""
    columns: list[Column] = []  # noqa: RUF012
    """A table's features, in order."""
    targets: list[Column] = []  # noqa: RUF012
    """The numbers to predict."""
    absent: list[str] = []  # noqa: RUF012
    """What the settings name and one site's data lack, such as `task.positive=4`."""
    row_numbers: list[str] = Field(default=[], exclude_if=lambda titles: not titles)
    """The columns that were left out of a table's features, since they only number its rows."""
    dates: list[str] = Field(default=[], exclude_if=lambda titles: not titles)
    """Those that were left out as dates."""
    unreadable: list[str] = Field(default=[], exclude_if=lambda titles: not titles)
    """Those that `task.skip_unreadable` left out."""
    has_numeric_time: bool = Field(default=False, exclude_if=lambda has: not has)
    """Whether `task.time` holds plain numbers, which might be meant as durations."""
    steps: int = 0
    """The rows of a series in one example."""
    origin: Origin | None = None
    class_weights: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = Field(
        default=None, exclude_if=lambda weights: weights is None
    )
    """Of each class in the training loss. Run formats 1 and 2 do not hold them."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def with_columns(self, columns: Sequence[Column]) -> Self:
        shape = [*filter(None, [self.steps]), sum(column.width for column in columns)]
        return self.model_copy(update={"columns": list(columns), "shape": shape})

    def identity(self) -> str:
        """Return the fields that a digest covers. Stored runs hold digests, so none may join."""
        column = {"__all__": {"name", "categories", "count", "mean", "sd"}}
        plain = dict.fromkeys(("classes", "shape", "encoding"), True)
        return self.model_dump_json(include=plain | {"columns": column, "targets": column})


def absent_everywhere(setting: str) -> BadInputError:
    if not setting.startswith("task.positive="):
        return BadInputError(f"{setting} occurs in no site's data")
    return BadInputError(
        f"{setting} occurs in no site's data, or in too few people's for any site to say so. "
        "If it is that rare, name the label's column in task.accept"
    )


def refuse_absent(sites: Sequence[Signature]) -> None:
    """Refuse a column or label that the settings name, if every site lacks it."""
    for setting in sites[0].absent:
        if all(setting in site.absent for site in sites):
            raise absent_everywhere(setting)


def key(name: str) -> str:
    """Return the form in which the names of columns and of sites are compared."""
    return " ".join(name.split()).casefold()


def sort_classes(names: set[str]) -> list[str]:
    """Order labels as numbers if they all are, otherwise as text."""
    try:
        if all(math.isfinite(float(name)) for name in names):
            return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        pass
    return sorted(names)


def name_sites(spellings: Mapping[str, int]) -> tuple[list[str], list[int]]:
    """Return the sites' names, and the code of each spelling, given how many rows have it.

    Case and spacing make no new site, and its commonest spelling names it.
    """
    chosen = {key(s): s for s in sorted(sorted(spellings, reverse=True), key=spellings.__getitem__)}
    names = sort_classes(set(chosen.values()))
    codes = {key(name): code for code, name in enumerate(names)}
    return names, [codes[key(spelling)] for spelling in spellings]


def find_twins(classes: list[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in case or spacing, and so are probably one."""
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(key(name), name)) != name:
            return other, name
    return None
