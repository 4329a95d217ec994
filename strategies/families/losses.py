"""What the algorithms that only change FedAvg's loss need of a task or a model."""

import logging
from typing import Any

from conf import schema
from conf.errors import BadInputError
from strategies.base.plan import Plan
from strategies.fedavg import FedAvg
from task.models.groups import Group
from task.objectives.lookup import require_classes

ABSENT = 1e-8
"""Stands in for a client's count of a label that it lacks."""


class OnLogits(FedAvg):
    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        require_classes(config.task, f"strategy={config.strategy.get('name')}")


class OnFeatures(FedAvg):
    def __init__(self, plan: Plan, settings: Any) -> None:
        super().__init__(plan, settings)
        layout = plan.trainer.layout
        if not layout.head and any(layout.model.children()):
            raise BadInputError(
                f"strategy={plan.config.strategy.get('name')} acts on what enters the head, and "
                "this model has no separate head; name one with model.head"
            )
        if not Group.named(layout, "body").size():
            logging.getLogger("undrift").warning(
                "strategy=%s acts on the features, and this model trains only its head, so it is "
                "FedAvg; use one with more layers, such as model=mlp",
                plan.config.strategy.get("name"),
            )
