"""FedRoD (Chen and Chao, 2022): a shared model for balanced labels, and a head that adds one's own.

client:  trains the shared model on loss(logit_c + log n_c), where n_c is its count of class c
         then trains its own head h on loss(logits + h(features)), with the rest held still
server:  as FedAvg

The paper trains the two in the same steps. A linear h is an offset to the shared head's weights.
"""

from torch import Tensor

from strategies.base.client import Client, Instructions
from strategies.families.losses import ABSENT, OnLogits
from task.files import Arrays
from task.models.groups import Group
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.batch import Batch
from task.training.trainer import Trained


class FedRodClient(Client):
    is_personal = _is_balanced = True

    def loss(self, batch: Batch) -> Tensor:
        if not self._is_balanced:
            return batch.loss
        return batch.loss_of(batch.outputs + self.label_counts.clamp(min=ABSENT).log())

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        self._is_balanced = False
        own = self.train(self._with_own_head(trained.weights), frozen="body").weights
        self.state["offset"] = self._head.take(own.trainable - trained.weights.trainable)
        return {"update": trained.update}

    def personalise(self, instructions: Instructions) -> Predictor:
        shared = self.own_start(instructions)
        is_known = "offset" in self.state
        return Predictor([self._with_own_head(shared) if is_known else self.adapt(shared)])

    @property
    def _head(self) -> Group:
        return self.group("head")

    def _with_own_head(self, shared: Weights) -> Weights:
        head = self._head.take(shared.trainable) + self.state.get("offset", 0)
        return shared._replace(trainable=self._head.put(shared.trainable, head))


class FedRod(OnLogits):
    client = FedRodClient
