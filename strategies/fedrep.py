"""FedRep (Collins et al., 2021): FedPer, with the head and the body trained in turn.

client:  trains its own head under the frozen body, then the body under that frozen head
server:  averages the bodies
"""

from typing import Annotated, Any

from pydantic import Field

from conf import schema
from conf.errors import BadInputError
from strategies.base.plan import Plan
from strategies.fedper import FedPer, FedPerClient
from task.models.groups import Group
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained


class FedRepClient(FedPerClient):
    def local_round(self, start: Weights, correction: Correction) -> Trained:
        if epochs := self.settings.head_epochs:
            start = self.train(start, frozen="body", epochs=epochs).weights
        return self.train(start, correction, frozen="head")


class FedRep(FedPer):
    client = FedRepClient

    class Settings(schema.Settings):
        head_epochs: Annotated[int, Field(ge=0, le=10**9)]
        """Epochs on the client's own head, before the round's usual training of the body."""

    def __init__(self, plan: Plan, settings: Any) -> None:
        if not Group.named(plan.trainer.layout, "body").size():
            raise BadInputError(
                "strategy=fedrep shares a body, and this model trains only its head; use one with "
                "more layers, such as model=mlp"
            )
        if not Group.named(plan.trainer.layout, "head").size():
            raise BadInputError(
                "strategy=fedrep trains a head of each client's own, and this model has no "
                "separate head; name one with model.head"
            )
        super().__init__(plan, settings)
