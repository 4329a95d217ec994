"""Check values against a schema, and word the first fault for a user."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from conf.errors import BadInputError
from conf.groups import GROUPS

Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], values: Mapping[str, Any], prefix: str = "") -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    path = [str(part) for part in fault["loc"]]
    if not prefix and path and path[0] in GROUPS:
        del path[1:2]  # pydantic adds the group's choice to the path
    key = prefix + ".".join(path)
    if fault["type"] == "value_error":
        raise BadInputError(str(fault["ctx"]["error"]))
    if fault["type"] == "missing" or fault["input"] is None:
        raise BadInputError(f"{key} needs a value")
    if fault["type"] == "extra_forbidden":
        raise BadInputError(f"unknown key {key}")
    raise BadInputError(f"{key}={fault['input']} {fault['msg'].removeprefix('Input ')}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give nested settings their dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return '; did you mean X?', or nothing when no known word is near."""
    known = list(known)
    same_ending = [key for key in known if key.rpartition(".")[2] == word.rpartition(".")[2]]
    near = same_ending or difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {near[0]}?" if near else ""


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def printable(text: str) -> str:
    """Blank the control characters in another machine's text, which would act on a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def who(client: object, name: str = "") -> str:
    """Return what messages call a client."""
    return f"site {name}" if name else f"client {client}"
