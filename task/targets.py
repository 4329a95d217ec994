"""Import what a `_target_` key names, and call it with the settings beside that key."""

import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from conf.errors import BadInputError
from conf.schema import Custom

OUR_PACKAGES = ("client_app", "conf", "server_app", "strategies", "task", "undrift")


@functools.cache
def find_target(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInputError(f"cannot import {target}: {error}") from None


def call_target(
    function: Callable[..., Any],
    block: Custom,
    offered: Mapping[str, Any],
    ours: Collection[str] = (),
) -> Any:
    """Pass the block's settings but for `ours`, and those `offered` that it has parameters for."""
    given = {key: value for key, value in (block.model_extra or {}).items() if key not in ours}
    try:
        wanted = inspect.signature(function).parameters
        arguments = {name: value for name, value in offered.items() if name in wanted}
        return function(**arguments | given)
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(f"{block.target_} failed: {error!r}") from None


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in OUR_PACKAGES


def own_digest(targets: Iterable[str]) -> str:
    """Identify the source files of those `targets` that are a user's own."""
    sources = []
    for target in targets:
        module = inspect.getmodule(find_target(target))
        path = getattr(module, "__file__", None)
        if module and path and module.__name__.partition(".")[0] not in OUR_PACKAGES:
            sources.append(Path(path).read_bytes())
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8] if sources else ""
