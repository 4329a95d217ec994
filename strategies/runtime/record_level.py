"""The algorithms and settings that record-level privacy cannot cover, and why."""

from collections.abc import Iterator

from conf import schema
from strategies.base.client import Client
from strategies.base.strategy import Strategy
from strategies.runtime.overrides import asks

_HOOKS = (
    *("starting_weights", "loss", "correction", "local_round", "report", "settle", "answer"),
    *("train", "fit", "evaluate", "personalise"),
)


def uncovered_settings(
    config: schema.Config, strategy: type[Strategy]
) -> Iterator[tuple[str, str]]:
    """Yield each such setting, as a user would write it, and the reason."""
    name, client = f"strategy={config.strategy.get('name')}", strategy.client
    if asks(strategy) or not strategy.trains_clients:
        yield name, "the answers to its queries are exact sums over the rows"
    if client.is_personal or "kept" in strategy.parameter_groups.values():
        yield name, "its clients' own models would be fitted and scored without noise"
    if client.loss is not Client.loss:
        yield name, "its client has a loss of its own, which may tie one row to others"
    if "loss" in strategy.sends or not _promises(client):
        yield name, "its client may read the rows outside the noisy steps (only_trains)"
    reasons = {
        f"refit={config.refit.name}": (config.refit.name != "none", "it needs exact sums"),
        "local.class_weights": (
            config.local.class_weights != "none",
            "the weights come from exact counts of the labels",
        ),
        "early_stopping.patience": (
            config.early_stopping.patience,
            "the last round would follow from exact scores",
        ),
        "personal.finetune": (config.personal.finetune, "adapting has no noise"),
        "personal.new_clients": (config.personal.new_clients, "adapting has no noise"),
        "task=series": (
            isinstance(config.task, schema.Series),
            "one row is in many overlapping windows, and the noise would hide only one window",
        ),
    }
    yield from ((key, why) for key, (is_set, why) in reasons.items() if is_set)


def _promises(client: type[Client]) -> bool:
    """A parent's promise says nothing of new code."""
    nearest = next(vars(c) for c in client.__mro__ if {"only_trains", *_HOOKS} & vars(c).keys())
    return bool(nearest.get("only_trains"))
