"""The client's hooks for a model of its own, which only personalised strategies need."""

import functools
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from conf.errors import BadInputError
from strategies.base.context import ClientContext, Instructions
from task.adaptation import Adaptation
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.sgd import Correction
from task.training.trainer import Turn


class Personalising:
    is_personal: ClassVar[bool] = False
    """Whether it predicts by a rule of its own, `personalise`, and not with the global model."""
    adapts_with_correction: ClassVar[bool] = False
    """Whether adapting uses the algorithm's `loss` and `correction`, and not the plain loss."""

    adaptation: Adaptation | None = None
    """What `adapt` last tried, and chose."""
    context: ClientContext
    turn: Turn

    def personalise(self, instructions: Instructions) -> Predictor:
        """Return this client's predictor. Changes to `self.state` are not kept."""
        start = self.own_start(instructions)
        if not self.needs_adapting(instructions):
            return Predictor([start])
        correction = self.correction(instructions) if self.adapts_with_correction else None
        return Predictor([self.adapt(start, correction)])

    def needs_adapting(self, instructions: Instructions) -> bool:
        context = self.context
        return bool(
            instructions["is_new"] or context.config.personal.finetune or context.lacks_kept
        )

    def own_start(self, instructions: Instructions) -> Weights:
        """Return `starting_weights`, with the groups that the client keeps."""
        self.context.start = self.context.with_kept(self.starting_weights(instructions))
        return self.context.start

    def adapt(self, start: Weights, correction: Correction | None = None) -> Weights:
        """Train every weight for `personal.epochs`, more slowly or not at all if that harms it."""
        context, attempt = self.context, functools.partial(self._attempt, start, correction)
        if context.noise_source:  # in a run; `undrift personalize` sends nothing
            raise BadInputError("privacy.unit=record does not cover adapting")
        context.start = context.start or start
        if not context.config.personal.checked:
            return attempt(1)
        # A few unlucky rows must not send a client back to weights that nobody has trained.
        is_untrained = start.trainable is context.trainer.initial.trainable or (
            context.lacks_kept and context.groups.kept.size()
        )
        no_rows = context.examples.select(np.arange(0))
        validation = no_rows if is_untrained else context.held_out.get("val", no_rows)
        self.adaptation = Adaptation(context.trainer, start, attempt, context.examples, validation)
        return self.adaptation.weights

    def _attempt(self, start: Weights, correction: Correction | None, share: float) -> Weights:
        trainer, personal = self.context.trainer, self.context.config.personal
        rate = share * (personal.lr or trainer.local.lr)
        changes = {"epochs": personal.epochs, "steps": None, "schedule": "constant", "lr": rate}
        local = trainer.local.model_copy(update=changes)
        loss = self._own_loss() if self.adapts_with_correction else None
        return trainer.train(
            start, self.context.examples, self.turn, correction or Correction(), local, loss=loss
        ).weights

    @abstractmethod
    def starting_weights(self, instructions: Instructions) -> Weights: ...

    @abstractmethod
    def correction(self, instructions: Instructions) -> Correction: ...

    @abstractmethod
    def _own_loss(self) -> Any: ...
