"""What record-level privacy cannot cover, and why."""

import logging
from collections.abc import Iterator

from torch import nn

from conf import schema
from strategies.base.client import Client
from strategies.base.strategy import Strategy
from task.objectives.lookup import objective_kind

log = logging.getLogger("undrift")

RECORDS = "privacy.unit=record"
_HOOKS = (
    *("starting_weights", "loss", "correction", "local_round", "report", "settle", "answer"),
    *("train", "fit", "evaluate", "personalise"),
)


def uncovered_settings(
    config: schema.Config, strategy: type[Strategy]
) -> Iterator[tuple[str, str]]:
    """Yield each such setting, as a user would write it, and the reason."""
    name, client = f"strategy={config.strategy.get('name')}", strategy.client
    if strategy.asks() or not strategy.trains_clients:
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


def missing_schema(task: schema.Task) -> str | None:
    """Say what to write, if the run would take names or figures from the rows."""
    if not isinstance(task, schema.UsersData) or task.public:
        return None
    labels = "[no, yes]" if objective_kind(task).reads_text else "{min: 0, max: 100}"
    columns = "  columns:\n    age: {min: 17, max: 90}\n    sex: {categories: [F, M]}\n"
    return (
        f"{RECORDS} needs task.schema=FILE, since labels, categories or scaling that came from "
        "the rows would give them away. Write what anyone may know in a YAML file, like this:\n"
        f"{columns * isinstance(task, schema.Table)}  labels: {labels}\n"
        "`undrift schema` drafts one from a file that is not sensitive"
    )


def _promises(client: type[Client]) -> bool:
    """A parent's promise says nothing of new code."""
    nearest = next(vars(c) for c in client.__mro__ if {"only_trains", *_HOOKS} & vars(c).keys())
    return bool(nearest.get("only_trains"))


def uncovered_layers(strategy: Strategy) -> Iterator[str]:
    """Yield the ways in which the model takes in rows other than through its gradient."""
    trainer, initial = strategy.plan.trainer, strategy.plan.initial
    modules = [*trainer.model.modules()]
    norms = (m for m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if initial.buffers.size or initial.counters.size or any(m.running_mean is None for m in norms):
        yield (
            "the model's buffers, such as BatchNorm's statistics, are exact figures of a batch; "
            "use model.norm=group, or GroupNorm in your own model"
        )
    if any(getattr(module, "max_norm", None) for module in modules):
        yield "an embedding's max_norm changes the rows that were looked up, without noise"


def warn_of_weak_cover(config: schema.Config, most_rows: int) -> None:
    if group := getattr(config.task, "group", None):
        log.warning(
            "The unit of privacy is one row, not one %s: whoever has several rows is less hidden",
            group,
        )
    if config.privacy.delta * most_rows > 1:
        log.warning(
            "privacy.delta=%g is large for a site with %s rows; keep it below 1 / rows",
            *(config.privacy.delta, f"{most_rows:,}"),
        )
