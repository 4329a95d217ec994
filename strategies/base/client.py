"""The client half of every algorithm."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from torch import Tensor

from conf.errors import BadInputError
from strategies.base.context import ClientContext, Fitted, Instructions, Loss
from task.adaptation import Adaptation
from task.files import Arrays, State
from task.models.groups import Group
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.batch import Batch
from task.training.sgd import Correction
from task.training.trainer import Trained, Turn

__all__ = ["Client", "Instructions"]


class Client(NumPyClient):
    """The client's half of an algorithm, and a Flower `NumPyClient`. As it is, it is FedAvg's.

    A round calls `starting_weights`, `correction`, `local_round` (with `loss` for each batch),
    `report` and `settle`. `instructions` is what the strategy's method of that name returned, and
    `round`. An object lasts for one message: what must outlive it goes in `state`.
    """

    # What the algorithm is.

    only_trains: ClassVar[bool] = True
    """Promises that it learns of its rows through one `train` a round and nothing else, as
    record-level privacy needs. A class that overrides a hook must make the promise again."""
    shares_buffers: ClassVar[bool] = True
    """False for an algorithm that sends no model at all."""
    is_personal: ClassVar[bool] = False
    """True if it predicts by `personalise`, and not with the global model."""
    adapts_with_correction: ClassVar[bool] = False
    """True makes `personalise` adapt with your `loss` and `correction`."""

    # What it decides in a round, in order.

    def starting_weights(self, instructions: Instructions) -> Weights:
        """Return the weights to train from."""
        return Weights.from_sections(self.received)

    def correction(self, instructions: Instructions) -> Correction:
        """Return what to add to every local gradient."""
        return Correction()

    def local_round(self, start: Weights, correction: Correction) -> Trained:
        """Train for the round. Override it to train in several phases."""
        return self.train(start, correction)

    def loss(self, batch: Batch) -> Tensor:
        """Return what a step descends on."""
        return batch.loss

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        """Return the sections that the strategy's `sends` names, and update `state`."""
        return {"update": trained.update}

    def settle(self, received: Arrays) -> None:
        """Update `state` from the report as the server will decode it.

        A strategy that sends control variates needs this in order to go with a codec.
        """

    # What it decides outside a round.

    def answer(self, question: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return this client's term of the sums that the strategy asks for."""
        raise BadInputError(f"{type(self).__name__} has no answer() for the query '{question}'")

    def personalise(self, instructions: Instructions) -> Predictor:
        """Return its own predictor: its starting weights, adapted if `needs_adapting`.

        Changes to `state` are not kept.
        """
        start = self.own_start(instructions)
        if not self.needs_adapting(instructions):
            return Predictor([start])
        correction = self.correction(instructions) if self.adapts_with_correction else None
        return Predictor([self.adapt(start, correction)])

    def needs_adapting(self, instructions: Instructions) -> bool:
        """True with `personal.finetune`, `instructions["is_new"]`, or untrained kept groups."""
        context = self.context
        return bool(
            instructions["is_new"] or context.config.personal.finetune or context.lacks_kept
        )

    # What it can use.

    state: State
    """NumPy arrays, `Weights` and JSON values, stored on the client's disk. It starts empty."""
    received: Arrays
    """The sections that the server sent: the global weights, or the strategy's `download`."""
    turn: Turn
    """The `round`, its `client` id, and `stream("purpose")`, a NumPy generator for those two."""
    adaptation: Adaptation | None = None

    def __init__(self, context: ClientContext, settings: Any) -> None:
        self.context = context
        self.settings = settings
        """The strategy's `Settings`."""

    @functools.cached_property
    def global_weights(self) -> Weights:
        """What the round starts from, or the model that a query is about."""
        assert self.context.start
        return self.context.start

    @functools.cached_property
    def label_counts(self) -> Tensor:
        """Its training rows of each label, as floats. A numeric target has one entry."""
        self._refuse_if_private("label_counts")
        trainer = self.context.trainer
        counts = trainer.objective.label_counts(np.asarray(self.context.examples.labels))
        return torch.tensor(counts, dtype=torch.float32, device=trainer.device)

    def batches(self, weights: Weights) -> Iterator[Batch]:
        """Yield its training rows under `weights`, in evaluation mode and without gradients."""
        self._refuse_if_private("batches()")
        return self.context.trainer.batches(weights, self.context.examples)

    def group(self, *names: str) -> Group:
        """Return these parameter groups, whose `take` and `put` work on a flat vector."""
        return Group.named(self.context.trainer.layout, *names)

    def train(
        self,
        start: Weights,
        correction: Correction | None = None,
        frozen: str | None = None,
        epochs: int | None = None,
    ) -> Trained:
        """Train for one round or for `epochs`, with the parameter group `frozen` held still too."""
        correction, loss = correction or Correction(), self._own_loss()
        if correction.step or loss:
            self._refuse_if_private("a step or loss of its own")
        return self.context.train(start, self.turn, correction, loss, frozen, epochs)

    def full_gradient(self, weights: Weights) -> np.ndarray:
        """Return the gradient of `loss` over all its training rows."""
        self._refuse_if_private("full_gradient()")
        context, loss = self.context, self._own_loss()
        return context.trainer.gradient(
            weights, context.examples, self.turn, loss=loss, frozen=context.groups.frozen
        )

    def own_start(self, instructions: Instructions) -> Weights:
        """Return `starting_weights`, with the groups that the client keeps."""
        self.context.start = self.context.with_kept(self.starting_weights(instructions))
        return self.context.start

    def adapt(self, start: Weights, correction: Correction | None = None) -> Weights:
        """Train every weight for `personal.epochs`, more slowly or not at all if that harms it."""
        attempt = functools.partial(self._attempt, start, correction)
        weights, self.adaptation = self.context.adapt(start, attempt)
        return weights

    def _attempt(self, start: Weights, correction: Correction | None, share: float) -> Weights:
        loss = self._own_loss() if self.adapts_with_correction else None
        return self.context.fine_tune(start, self.turn, correction or Correction(), loss, share)

    def _refuse_if_private(self, what: str) -> None:
        if self.context.is_noised:
            raise BadInputError(
                f"{type(self).__name__} uses {what}, which privacy.unit=record does not cover"
            )

    def _own_loss(self) -> Loss | None:
        """Return None for the task's own loss, which may take a fast path."""
        return None if getattr(self.loss, "__func__", None) is _TASK_LOSS else self.loss

    # Flower's method. The runtime serves it by calling the hooks above.

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> Fitted:
        return self.context.fit(self, parameters, config)


_TASK_LOSS = Client.loss
