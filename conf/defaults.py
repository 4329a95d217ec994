"""The defaults that ship, read straight from the YAML files."""

import functools
from typing import Any

import yaml

from conf.groups import CONF, GROUPS, shipped
from conf.schema import Config
from conf.validation import flatten


@functools.cache
def shipped_block(group: str, choice: str) -> dict[str, Any]:
    """Return the settings of one choice of a group, or none if that choice is a user's own."""
    if choice not in shipped(group):
        return {}
    block = _read(f"{group}/{choice}")
    return block.get(group, block)  # a task's file sets other groups too


def shipped_root() -> dict[str, Any]:
    """Return the settings that are in no group."""
    return _read("config")


def has_default_model(config: Config) -> bool:
    """Return whether the model is just what the task brings."""
    groups = _read(f"task/{config.task.name}").get("defaults", ())
    block = shipped_block("model", config.model.name)
    is_unchanged = block.items() <= config.model.model_dump().items()
    return {"override /model": config.model.name} in groups and is_unchanged


def defaults_of(config: Config) -> dict[str, Any]:
    """Return, by dotted key, the defaults for the groups that `config` has chosen."""
    blocks = config.model_dump()
    chosen = {group: shipped_block(group, str(blocks[group].get("name"))) for group in GROUPS}
    by_task = flatten(_read(f"task/{config.task.name}"))  # which sets other blocks too
    return (
        flatten(_read("config") | chosen)
        | {k: by_task[k] for k in by_task if "." in k}
        | {
            key: flatten(blocks).get(value[2:-1])
            for key, value in flatten(chosen).items()
            if isinstance(value, str) and value.startswith("${")
        }
    )


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_bytes())
