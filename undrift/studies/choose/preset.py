"""A preset of candidates: the one that ships, or a user's file."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field

from conf.errors import BadInputError
from conf.groups import CONF, shipped
from conf.schema import Settings
from conf.validation import validate

MOST_TRIALS, MOST_CANDIDATES = 1000, 100
_NUMBER = re.compile(r"\d*\.?\d+(e[-+]?\d+)?")

Fact = Literal["skew", "imbalance", "body", "classes", "clients", "rows"]
FACTS = {
    "skew": "the label skew",
    "imbalance": "the largest client's size over the median's",
    "body": "the share of the model's weights outside its head",
    "classes": "the number of classes",
    "clients": "the number of clients",
    "rows": "the number of rows",
}
Arguments = dict[str, str]
"""Each KEY=VALUES as it was typed, by its key."""


class Candidate(Settings):
    arguments: list[str]
    without: list[str] = Field(default_factory=list)
    """Keys of the preset's own `arguments` that mean nothing to it."""
    model: str | None = None
    """The one that it needs. Unlike an argument, it gives way to a model that the user fixed."""
    follows: str | None = None
    """An earlier candidate whose model it only refits or fine-tunes, which saves a run."""
    at_least: dict[Fact, float] = Field(default_factory=dict)
    at_most: dict[Fact, float] = Field(default_factory=dict)

    def why_not(self, facts: Mapping[str, float]) -> str | None:
        for bounds, sign, side in ((self.at_least, 1, "more"), (self.at_most, -1, "less")):
            for fact, bound in bounds.items():
                if sign * (found := facts[fact]) < sign * bound:
                    limit = f"{bound:,g} or {side}"
                    return f"{FACTS[fact]} is {round(found, 2):,}, and it is tried only at {limit}"
        return None


class Preset(Settings):
    trials: Annotated[int, Field(ge=1, le=MOST_TRIALS)] = 5
    most_rounds: Annotated[int, Field(ge=1, le=1000)] = 5
    """As a multiple of the usual. With 1, every run has just its `rounds`."""
    arguments: list[str] = Field(default_factory=list)
    candidates: Annotated[dict[str, Candidate], Field(min_length=1, max_length=MOST_CANDIDATES)]
    trees: Annotated[list[dict[str, Any]], Field(min_length=1)] = Field(default=[{}])


def read_preset(name: str) -> Preset:
    is_shipped = name in shipped("candidates")
    path = CONF / "candidates" / f"{name}.yaml" if is_shipped else Path(name).expanduser()
    try:
        content = yaml.safe_load(path.read_bytes())
        if not isinstance(content, dict):
            raise BadInputError("it must hold keys and values")
        return validate(Preset, content)
    except OSError as error:
        raise BadInputError(f"cannot read candidates={name}: {error.strerror}") from None
    except (yaml.YAMLError, BadInputError) as error:
        raise BadInputError(f"{path}: {' '.join(str(error).split())}") from None


def by_key(arguments: Iterable[str], settings: Mapping[str, Any]) -> Arguments:
    """`settings` are the values that KEY*=VALUES multiplies."""
    found = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key.endswith("*"):
            if not isinstance(value := settings.get(key := key[:-1]), int | float):
                raise BadInputError(f"{argument}: {key} has no number to multiply")
            argument = f"{key}={_multiplied(text, value)}"
        found[key] = argument
    return found


def _multiplied(text: str, value: float) -> str:
    def product(factor: re.Match[str]) -> str:
        exact = float(factor[0]) * value
        return str(max(1, round(exact)) if isinstance(value, int) else float(f"{exact:.4g}"))

    return _NUMBER.sub(product, text)
