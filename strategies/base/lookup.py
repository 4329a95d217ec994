"""Find the classes that a config's `strategy` and `aggregator` name, and check their settings."""

from collections.abc import Mapping
from typing import Any, TypeVar

from conf.errors import BadInputError
from conf.schema import Config, Settings
from conf.validation import validate
from strategies.base.strategy import Strategy
from strategies.fedprox import SCHEDULE_KEYS
from strategies.parts.aggregator import Aggregator
from strategies.parts.composition import refuse_unsound
from task.targets import find_target

Part = TypeVar("Part", Strategy, Aggregator)


def find_strategy(config: Config) -> tuple[type[Strategy], Settings]:
    """Also refuses the parts that it cannot go with."""
    found, settings = _find(Strategy, config.strategy, "strategy.")  # type: ignore[type-abstract]
    if found.needs_sgd and config.local.optimizer != "sgd":
        raise BadInputError(
            f"strategy={config.strategy.get('name')} corrects SGD's steps, which "
            f"local.optimizer={config.local.optimizer} would rescale; use local.optimizer=sgd"
        )
    refuse_unsound(config, found)
    found.refuse(config, settings)
    return found, settings


def find_aggregator(config: Config) -> Aggregator:
    found, settings = _find(Aggregator, config.aggregator, "aggregator.")  # type: ignore[type-abstract]
    return found(settings)


def _find(base: type[Part], block: Mapping[str, Any], prefix: str) -> tuple[type[Part], Settings]:
    settings = {key: value for key, value in block.items() if key not in ("name", "_target_")}
    found = find_target(target := str(block.get("_target_")))
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BadInputError(f"{target} is not a subclass of undrift.{base.__name__}")
    if settings.get("schedule") == "constant":  # FedProx's YAML, for a class with only its `mu`
        unused = {*SCHEDULE_KEYS} - found.Settings.model_fields.keys()
        settings = {key: value for key, value in settings.items() if key not in unused}
    return found, validate(found.Settings, settings, prefix)
