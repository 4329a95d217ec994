"""Find the class that a config's `strategy` block names, and check its settings."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from conf.errors import BadInputError
from conf.schema import Settings
from conf.validation import validate
from strategies.strategy import Strategy


def find_strategy(block: Mapping[str, Any]) -> tuple[type[Strategy], Settings]:
    settings = {key: value for key, value in block.items() if key not in ("name", "_target_")}
    target = str(block.get("_target_"))
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInputError(f"cannot import the strategy {target}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise BadInputError(f"{target} is not a subclass of undrift.Strategy")
    return found, validate(found.Settings, settings, "strategy.")
