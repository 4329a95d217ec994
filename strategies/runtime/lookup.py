"""Find the classes that a config's `strategy` and `aggregator` name, and check their settings."""

from collections.abc import Mapping
from typing import Any, TypeVar

from conf.defaults import shipped_block
from conf.errors import BadInputError
from conf.schema import Config, Settings
from conf.validation import validate
from strategies.base.aggregator import Aggregator
from strategies.base.strategy import Strategy
from strategies.runtime.composition import refuse_unsound
from task.objectives.lookup import require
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
    if config.local.class_weights != "none":
        require(config.task, "balance", "local.class_weights", "classes")
    if config.attack.name == "label_flip":
        require(config.task, "flipped", "attack=label_flip", "classes")
    if config.refit.name != "none":
        require(config.task, "regression_targets", "refit=ridge", "targets for least squares")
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
    # A class named over a shipped choice need not have those of its keys that were left alone.
    shipped = shipped_block(prefix.rstrip("."), str(block.get("name")))
    for key, default in shipped.items() if shipped.get("_target_") != target else ():
        is_untouched = settings.get(key) == default or str(default).startswith("${")
        if is_untouched and key not in found.Settings.model_fields:
            settings.pop(key, None)
    return found, validate(found.Settings, settings, prefix)
