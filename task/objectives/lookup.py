"""Find the Objective that `task.target` names."""

from conf import schema
from conf.errors import BadInputError
from task.data.signature import Signature
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.forecasts import Forecasts
from task.objectives.labels import Labels
from task.objectives.numbers import Numbers
from task.objectives.survival import Survival
from task.objectives.tokens import Tokens
from task.targets import find_target

SHIPPED: dict[str, type[Objective]] = {
    "class": Classes,
    "number": Numbers,
    "labels": Labels,
    "survival": Survival,
    "series": Forecasts,
    "generate": Tokens,
}


def objective_kind(task: schema.Task) -> type[Objective]:
    target = schema.target_of(task)
    found = SHIPPED.get(target) or find_target(target)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise BadInputError(f"task.target={target} is not a subclass of undrift.Objective")
    if getattr(found, "__abstractmethods__", None):
        raise BadInputError(f"task.target={target} must define loss(self, outputs, labels)")
    duration = isinstance(task, schema.UsersData) and task.duration
    if issubclass(found, Survival) and not duration:
        raise BadInputError(
            f"task.target={target} needs task.duration, the column of times to the event or to "
            "censoring, in task=table, text or image"
        )
    if duration and (found.reads_text or target in SHIPPED.keys() - {"survival"}):
        raise BadInputError(f"task.duration needs task.target=survival, not {target}")
    return found


def objective_for(task: schema.Task, signature: Signature, metric: str | None = None) -> Objective:
    standardize = getattr(task, "standardize", False)
    has_event = isinstance(task, schema.UsersData) and bool(getattr(task, "positive", None))
    objective = objective_kind(task)(signature.classes, signature.targets, standardize, has_event)
    objective.metric, objective.task = metric or objective.headline, task
    objective.class_weights = signature.class_weights or ()
    return objective


def require_classes(task: schema.Task, setting: str) -> None:
    """Refuse `setting` unless each row has one class, and the outputs are their logits."""
    if not issubclass(objective_kind(task), Classes):
        raise BadInputError(
            f"{setting} needs one class for each row, which task.target={schema.target_of(task)} "
            "does not have"
        )


def require(task: schema.Task, method: str, setting: str, need: str, advice: str = "") -> None:
    """Refuse `setting` if the task's Objective lacks the optional `method`."""
    if not objective_kind(task).offers(method):
        target = schema.target_of(task)
        chosen = f"task={target}" if target == task.name else f"task.target={target}"
        raise BadInputError(
            f"{setting} needs {need}, which {chosen} does not have (Objective.{method}){advice}"
        )
