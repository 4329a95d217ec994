"""Import what a `_target_` key names, and call it with the settings beside that key."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from conf.errors import BadInputError
from conf.schema import Custom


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
