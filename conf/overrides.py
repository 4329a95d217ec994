"""Read KEY=VALUE arguments with Hydra's grammar, and expand a multirun into its jobs."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from conf.errors import BadInputError
from conf.groups import GROUPS, choices
from conf.schema import Is
from conf.settings import keys

MAX_JOBS = 10_000
_WORDS = ("null", "true", "false", "inf", "nan")
_BELOW_GROUPS = tuple(f"{group}." for group in GROUPS)

Overrides = dict[str, Any]
"""Values by dotted key. A key that starts with `+` may be new to its group."""


def parse(arguments: Sequence[str], *, multirun: bool = False) -> list[Overrides]:
    """Return the overrides of each job; without `multirun` there is one."""
    values = dict(_read(argument, multirun) for argument in arguments)
    if math.prod(map(len, values.values())) > MAX_JOBS:
        raise BadInputError(f"a multirun may have at most {MAX_JOBS:,} jobs")
    return [dict(zip(values, job, strict=True)) for job in itertools.product(*values.values())]


def read_override(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        raise BadInputError(f"cannot read '{argument}'; write settings as KEY=VALUE") from None


def as_arguments(overrides: Overrides) -> list[str]:
    """Return what `parse` would read back as `overrides`."""
    return [_argument(key, value) for key, value in overrides.items()]


def _argument(key: str, value: Any) -> str:
    """A list of columns or labels is read as text, so its numbers need no quotes."""
    is_names = key in keys(Is.TEXT) and isinstance(value, list) and value
    if is_names and all(isinstance(name, str) and name.isalnum() for name in value):
        return f"{key}=[{','.join(value)}]"
    return f"{key}={_spelt(value)}"


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII) and value.lower() not in _WORDS
    return value if is_plain else QuotedString(value, Quote.single).with_quotes()


def _read(argument: str, multirun: bool) -> tuple[str, list[Any]]:
    key, _, text = argument.partition("=")
    # Paths, columns and labels are taken as typed: Hydra's grammar refuses accents and brackets.
    is_swept = multirun and key != "out" and "," in text
    if key in (*keys(Is.TEXT), "task.sites") and re.fullmatch(r"\[[^\[\]'\"]+\]", text):
        return key, [[title.strip() for title in text[1:-1].split(",")]]
    is_hydras = is_swept or text[:1] in ("'", '"', "[") or text == "null"
    is_hydras |= key == "task.indicators" and text.lower() in ("true", "false")
    is_hydras |= key == "task.sites" and text.isdecimal()  # for task=regression it is a count
    if key in (*keys(Is.PATH), *keys(Is.TEXT)) and not is_hydras:
        if not text:
            raise BadInputError(f"{key} needs a value")
        return key, [text]
    override = read_override(argument)
    key = override.key_or_group
    if override.is_delete():
        return key, [None]
    if override.is_sweep_override() and not multirun:
        raise BadInputError(f"'{argument}' has several values; use `undrift run -m` to run each")
    is_new = (override.is_add() or override.is_force_add()) and key.startswith(_BELOW_GROUPS)
    return f"+{key}" if is_new else key, _values(override)


def _values(override: Override) -> list[Any]:
    value = override.value()
    if not override.is_sweep_override():
        return [value]
    if isinstance(value, Glob):
        values = value.filter(choices(override.key_or_group))
    elif override.is_discrete_sweep():
        values = list(itertools.islice(override.sweep_iterator(), MAX_JOBS + 1))
    else:
        raise BadInputError(f"'{override.input_line}' is an interval; list its values")
    if not values:
        raise BadInputError(f"'{override.input_line}' has no values")
    return [Override._convert_value(value) for value in values]
