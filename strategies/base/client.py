"""The client half of every algorithm. With nothing overridden, it is FedAvg's."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from conf.errors import BadInputError
from strategies.base.context import ClientContext, Instructions
from strategies.base.personal import Personalising
from strategies.runtime.client_runtime import ClientRuntime
from task.files import Arrays
from task.models.groups import Group
from task.models.weights import Weights
from task.training.batch import Batch
from task.training.sgd import Correction
from task.training.trainer import Trained

__all__ = ["Client", "Instructions"]


class Client(Personalising, ClientRuntime):
    """In a round: `starting_weights`, steps on `loss` with `correction`, `report`, `settle`."""

    only_trains: ClassVar[bool] = True
    """Whether its hooks learn of the rows through one `train` a round and nothing else, as
    record-level privacy needs. A subclass with hooks of its own must say so again."""

    def __init__(self, context: ClientContext, settings: Any) -> None:
        self.context, self.settings = context, settings

    # What an algorithm decides.

    def starting_weights(self, instructions: Instructions) -> Weights:
        return Weights.from_sections(self.received)

    def loss(self, batch: Batch) -> Tensor:
        """Return what a step descends on."""
        return batch.loss

    def correction(self, instructions: Instructions) -> Correction:
        """Return what to add to every local gradient."""
        return Correction()

    def local_round(self, start: Weights, correction: Correction) -> Trained:
        """Train for the round, in more than one phase if need be."""
        return self.train(start, correction)

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        """Return the sections that the strategy's `sends` names, and update `self.state`."""
        return {"update": trained.update}

    def settle(self, received: Arrays) -> None:
        """Update `self.state` from the report as the server will read it, after any codec."""

    def answer(self, question: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return this client's term of the sums that the strategy asks for."""
        raise BadInputError(f"{type(self).__name__} has no answer() for the query '{question}'")

    # What it can use.

    @functools.cached_property
    def global_weights(self) -> Weights:
        """What the round starts from, or the model that a query is about."""
        assert self.context.start
        return self.context.start

    @functools.cached_property
    def label_counts(self) -> Tensor:
        """Its training rows of each label, as floats on the model's device."""
        self._refuse_if_private("label_counts")
        trainer = self.context.trainer
        counts = trainer.objective.label_counts(np.asarray(self.context.examples.labels))
        return torch.tensor(counts, dtype=torch.float32, device=trainer.device)

    def batches(self, weights: Weights) -> Iterator[Batch]:
        """Yield its training rows under `weights`, in evaluation mode and without gradients."""
        self._refuse_if_private("batches()")
        return self.context.trainer.batches(weights, self.context.examples)

    def group(self, *names: str) -> Group:
        """Return the tensors that are in any of these parameter groups."""
        return Group.named(self.context.trainer.layout, *names)

    def train(
        self,
        start: Weights,
        correction: Correction | None = None,
        frozen: str | None = None,
        epochs: int | None = None,
    ) -> Trained:
        """Train for one round or for `epochs`, with the parameter group `frozen` held still too."""
        context, still, local = self.context, self.context.groups.frozen, self.context.trainer.local
        if frozen:
            layout = context.trainer.layout
            still = Group(layout, still.names | Group.named(layout, frozen).names)
        if epochs:
            local = local.model_copy(update={"epochs": epochs, "steps": None})
        correction = correction or Correction()
        given = start, context.examples, self.turn, correction, local
        if not context.config.privacy.hides_records:
            return context.trainer.train(
                *given, loss=self._own_loss(), frozen=still, has_later_hooks=context.has_later_hooks
            )
        if correction.step or self._own_loss():
            self._refuse_if_private("a step or loss of its own")
        assert context.noise_source
        private = context.noise_source.training(local, len(context.examples), self.turn)
        return context.trainer.train_privately(*given, private, still)

    def full_gradient(self, weights: Weights) -> np.ndarray:
        """Return the gradient of `loss` over all its training rows."""
        self._refuse_if_private("full_gradient()")
        context = self.context
        return context.trainer.gradient(
            weights,
            context.examples,
            self.turn,
            loss=self._own_loss(),
            frozen=context.groups.frozen,
        )

    def _refuse_if_private(self, what: str) -> None:
        if self.context.config.privacy.hides_records:
            raise BadInputError(
                f"{type(self).__name__} uses {what}, which privacy.unit=record does not cover"
            )

    def _own_loss(self) -> Any:
        """Return None for the task's own loss, which may take a fast path."""
        return self.loss if is_loss_hook(self.loss) else None


_PLAIN_LOSS = Client.loss


def is_loss_hook(method: object) -> bool:
    """A client of the first release may have a `loss` of another meaning, which is left alone."""
    if getattr(method, "__func__", None) is _PLAIN_LOSS or not callable(method):
        return False
    try:
        inspect.signature(method).bind(None)
    except (TypeError, ValueError):
        return False
    return True
