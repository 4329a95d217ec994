"""FedBABU (Oh et al., 2022): the random head stays frozen, and clients fine-tune at the end."""

from conf import schema
from conf.errors import BadInputError
from strategies.base.client import Instructions
from strategies.base.plan import Plan
from strategies.families.body import BodyAveraging
from strategies.fedavg import FedAvgClient
from task.files import Arrays
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.stepping import Step
from task.training.trainer import Trained


class FedBabuClient(FedAvgClient):
    is_personal = True

    def correction(self, instructions: Instructions) -> Correction:
        return Correction(step=self._step)

    def _step(self, step: Step) -> None:
        gradient = step.gradient()
        gradient[self.bench.trainer.layout.body :] = 0
        step.descend(gradient)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        return {"update": trained.update[: self.bench.trainer.layout.body]}

    def needs_adapting(self, instructions: Instructions) -> bool:
        return True


class FedBabu(BodyAveraging):
    client = FedBabuClient
    needs_sgd = True

    def __init__(self, plan: Plan, settings: schema.Settings) -> None:
        super().__init__(plan, settings)
        if not self.size("update"):
            raise BadInputError(
                "strategy=fedbabu freezes the last layer, and this model trains no other; "
                "use one with more, such as model=mlp"
            )
