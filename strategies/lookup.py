"""Find the class that a config's `strategy` block names, and check its settings."""

from conf.errors import BadInputError
from conf.schema import Config, Settings
from conf.validation import validate
from strategies.strategy import Strategy
from task.targets import find_target


def find_strategy(config: Config) -> tuple[type[Strategy], Settings]:
    settings = dict(config.strategy)
    name, target = settings.pop("name", None), str(settings.pop("_target_", None))
    found = find_target(target)
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise BadInputError(f"{target} is not a subclass of undrift.Strategy")
    if found.needs_sgd and config.local.optimizer != "sgd":
        raise BadInputError(
            f"strategy={name} corrects SGD's steps, which local.optimizer={config.local.optimizer} "
            "would rescale; use local.optimizer=sgd"
        )
    return found, validate(found.Settings, settings, "strategy.")
