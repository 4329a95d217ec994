"""The client's hooks for a model of its own, which only personalised strategies need."""

from abc import abstractmethod
from typing import Any, ClassVar

from conf.errors import BadInputError
from strategies.base.bench import Instructions, Workbench
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.sgd import Correction
from task.training.trainer import Turn


class Personalising:
    is_personal: ClassVar[bool] = False
    """Whether it predicts by a rule of its own, `personalise`, and not with the global model."""
    adapts_with_correction: ClassVar[bool] = False
    """Whether adapting uses the algorithm's `loss` and `correction`, and not the plain loss."""

    bench: Workbench
    turn: Turn

    def personalise(self, instructions: Instructions) -> Predictor:
        """Return this client's predictor. Changes to `self.state` are not kept."""
        start = self.own_start(instructions)
        if not self.needs_adapting(instructions):
            return Predictor([start])
        correction = self.correction(instructions) if self.adapts_with_correction else None
        return Predictor([self.adapt(start, correction)])

    def needs_adapting(self, instructions: Instructions) -> bool:
        bench = self.bench
        return bool(instructions["is_new"] or bench.config.personal.finetune or bench.lacks_kept)

    def own_start(self, instructions: Instructions) -> Weights:
        """Return `starting_weights`, with the groups that the client keeps."""
        self.bench.start = self.bench.with_kept(self.starting_weights(instructions))
        return self.bench.start

    def adapt(self, start: Weights, correction: Correction | None = None) -> Weights:
        """Train every weight for `personal.epochs`."""
        trainer, personal = self.bench.trainer, self.bench.config.personal
        if self.bench.curator:  # in a run; `undrift personalize` sends nothing
            raise BadInputError("privacy.unit=record does not cover adapting")
        changes = {"epochs": personal.epochs, "steps": None, "schedule": "constant"}
        local = trainer.local.model_copy(update=changes | {"lr": personal.lr or trainer.local.lr})
        loss = self._own_loss() if self.adapts_with_correction else None
        self.bench.start = self.bench.start or start
        return trainer.train(
            start, self.bench.examples, self.turn, correction or Correction(), local, loss=loss
        ).weights

    @abstractmethod
    def starting_weights(self, instructions: Instructions) -> Weights: ...

    @abstractmethod
    def correction(self, instructions: Instructions) -> Correction: ...

    @abstractmethod
    def _own_loss(self) -> Any: ...
