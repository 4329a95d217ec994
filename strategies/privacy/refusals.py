"""The data and models that record-level privacy cannot cover, and why."""

import logging
from collections.abc import Iterator

from torch import nn

from conf import schema
from task.objectives.lookup import objective_kind
from task.training.trainer import Trainer

log = logging.getLogger("undrift")

RECORDS = "privacy.unit=record"


def missing_schema(task: schema.Task) -> str | None:
    """Say what to write, if the run would take names or statistics from the rows."""
    if not isinstance(task, schema.UsersData) or task.public:
        return None
    labels = "[no, yes]" if objective_kind(task).reads_text else "{min: 0, max: 100}"
    columns = ""
    if isinstance(task, schema.Table):
        columns = "  columns:\n    age: {min: 17, max: 90}\n    sex: {categories: [F, M]}\n"
    return (
        f"{RECORDS} needs task.schema=FILE, since labels, categories or scaling that came from "
        "the rows would give them away. Write what anyone may know in a YAML file, like this:\n"
        f"{columns}  labels: {labels}\n"
        "`undrift schema` drafts one from a file that is not sensitive"
    )


def uncovered_layers(trainer: Trainer) -> Iterator[str]:
    """Yield the ways in which the model takes in rows other than through its gradient."""
    initial, modules = trainer.initial, [*trainer.model.modules()]
    norms = (m for m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if initial.buffers.size or initial.counters.size or any(m.running_mean is None for m in norms):
        yield (
            "the model's buffers, such as BatchNorm's statistics, are exact statistics of a batch; "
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
