"""Look up, by dotted key, what the schema says of a setting."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from conf.schema import Config, Is, Settings
from conf.validation import flatten

# Each strategy brings its own schema, and `choose` has a key that no run has.
_OUTSIDE_SCHEMA = {"strategy.server_data": Is.PATH, "candidates": Is.TEXT}
_OUTSIDE_DEFAULTS = {
    "refit.name": "none",
    "strategy.damping": 1.0,
    "strategy.layers": None,
    "strategy.mix": "probabilities",
    "strategy.absent": 1e-8,
    "strategy.safeguard": False,
}
_SITE_FILES = ("task.sites", "task._sites_")


def has(key: str, trait: Is) -> bool:
    """Whether the setting has the trait, or a block that holds it has."""
    parts = key.lstrip("+").split(".")
    return any(trait in _traits().get(".".join(parts[: n + 1]), Is(0)) for n in range(len(parts)))


def keys(trait: Is) -> list[str]:
    """Return the settings and blocks that have the trait."""
    return [key for key, traits in _traits().items() if trait in traits]


def is_incidental(key: str, value: object = None) -> bool:
    return has(key, Is.INCIDENTAL) and not _counts_sites(key, value)


def is_implied(key: str, value: object) -> bool:
    """Whether a stored run that lacks the setting means this value."""
    return key in _implied() and value == _implied()[key]


def forbidden_changes(earlier: Config, later: Config) -> dict[str, tuple[object, object]]:
    """Return the two values of each key that would make `later` another run."""
    before, after = flatten(earlier.model_dump()), flatten(later.model_dump())
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
        and (not has(key, Is.RESUMABLE) or _counts_sites(key, before.get(key)))
    }


def _counts_sites(key: str, value: object) -> bool:
    """`task.sites` is a path only where it names files."""
    return key in _SITE_FILES and not isinstance(value, str | list)


@functools.cache
def _traits() -> dict[str, Is]:
    found = defaultdict(lambda: Is(0), _OUTSIDE_SCHEMA)
    for key, field in _fields(Config):
        for trait in field.metadata:
            if isinstance(trait, Is):
                found[key] |= trait
    return dict(found)


@functools.cache
def _implied() -> dict[str, Any]:
    defaults = {key: field.default for key, field in _fields(Config) if not field.is_required()}
    return defaults | _OUTSIDE_DEFAULTS


def _fields(kind: Any, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the fields of a block and of those in it. A group's choices may repeat a key."""
    if isinstance(kind, type) and issubclass(kind, Settings):
        for name, field in kind.model_fields.items():
            key = prefix + (field.alias or name)
            yield key, field
            yield from _fields(field.annotation, f"{key}.")
    else:
        for option in get_args(kind):
            yield from _fields(option, prefix)
