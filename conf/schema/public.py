"""The content of `task.schema`: what anyone may know of the data, whoever is in them.

A config holds it as one line of JSON, so it travels and is stored with the other settings.
"""

import functools
import json
import math
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from conf.schema.common import Settings, Title

MAX_COLUMNS, MAX_CATEGORIES, MAX_LABELS = 20_000, 1000, 10_000
_Number = Annotated[float, Field(ge=-1e30, le=1e30)]
_Name = Annotated[Title, Field(pattern=r"\S")]


class Facts(Settings):
    """Of one column: its categories, or the range of its numbers."""

    model_config = ConfigDict(strict=False)  # a file's values are all read as text

    categories: Annotated[list[_Name], Field(min_length=1, max_length=MAX_LABELS)] | None = None
    min: _Number | None = None
    max: _Number | None = None
    mean: _Number | None = None
    sd: Annotated[_Number, Field(gt=0)] | None = None
    unit: Annotated[str, Field(max_length=20)] | None = None

    @property
    def scaling(self) -> tuple[float, float]:
        """The mean and deviation. Unless given, they are those of an even spread over the range."""
        assert self.min is not None
        assert self.max is not None
        middle = (self.min + self.max) / 2 if self.mean is None else self.mean
        return middle, self.sd or (self.max - self.min) / math.sqrt(12)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.categories:
            if len(self.model_dump(exclude_none=True)) > 1:
                raise ValueError("has categories, so it takes no min, max, mean, sd or unit")
            refuse_repeats(self.categories)
        elif self.min is None or self.max is None:
            raise ValueError("needs both min and max, or a list of categories")
        elif self.min >= self.max:
            raise ValueError("needs a min that is below its max")
        elif not self.min <= self.scaling[0] <= self.max:
            raise ValueError("has a mean outside its range")
        return self


class Schema(Settings):
    columns: Annotated[dict[_Name, Facts], Field(max_length=MAX_COLUMNS)] = {}  # noqa: RUF012
    labels: Facts | None = None
    """A file may give a plain list, which is its categories."""

    @model_validator(mode="before")
    @classmethod
    def _with_listed_labels(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(labels := given.get("labels"), list):
            return given | {"labels": {"categories": labels}}
        return given

    @model_validator(mode="after")
    def _has_sound_columns(self) -> Self:
        refuse_repeats([*self.columns])
        for name, facts in self.columns.items():
            if len(facts.categories or ()) > MAX_CATEGORIES:
                raise ValueError(f"has over {MAX_CATEGORIES:,} categories in column '{name}'")
        return self

    @classmethod
    def of(cls, given: object) -> Self:
        """Raise a ValueError that names the first fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        where = ".".join(str(part)[:40] for part in fault["loc"])
        why = {
            "value_error": fault["msg"].removeprefix("Value error, "),
            "extra_forbidden": "is not a known key",
            "model_type": "should hold keys and values, as in "
            + ("{min: 0, max: 9} or {categories: [a, b]}" if where else "columns: and labels:"),
            "string_pattern_mismatch": "is empty",
        }.get(fault["type"], fault["msg"].removeprefix("Input "))
        raise ValueError(f"task.schema: {where} {why}" if where else f"task.schema {why}")

    def text(self) -> str:
        return as_line(self.model_dump(exclude_defaults=True))


def as_line(content: object) -> str:
    """OmegaConf would take a dollar sign for the start of a reference."""
    return json.dumps(content, ensure_ascii=False).replace("$", "\\u0024")


@functools.lru_cache(maxsize=4)
def parsed(text: str) -> Schema:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("task.schema must hold the schema itself here, and not a path") from None
    return Schema.of(given)


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def refuse_repeats(names: list[str]) -> None:
    seen = set()
    for name in names:
        if plain(name) in seen:
            raise ValueError(f"has '{name[:40]}' twice")
        seen.add(plain(name))
