"""Import what a `_target_` key names, and call it with the settings beside that key."""

import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conf.errors import BadInputError
from conf.schema import Config, Custom

OUR_PACKAGES = ("client_app", "conf", "server_app", "strategies", "task", "undrift")


@functools.cache
def find_target(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInputError(f"cannot import {target}: {error}") from None


def call_target(function: Callable[..., Any], block: Custom, offered: Mapping[str, Any]) -> Any:
    """Pass the block's own settings, and those `offered` that the function has parameters for."""
    try:
        wanted = inspect.signature(function).parameters
        arguments = {name: value for name, value in offered.items() if name in wanted}
        return function(**arguments | (block.model_extra or {}))
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(f"{block.target_} failed: {error!r}") from None


def own_digest(config: Config) -> str:
    """Identify the source files of a user's own strategy, aggregator and model."""
    blocks, sources = config.model_dump(include={"strategy", "aggregator", "model"}), []
    for target in (block["_target_"] for block in blocks.values() if "_target_" in block):
        module = inspect.getmodule(find_target(str(target)))
        path = getattr(module, "__file__", None)
        if module and path and module.__name__.partition(".")[0] not in OUR_PACKAGES:
            sources.append(Path(path).read_bytes())
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8] if sources else ""
