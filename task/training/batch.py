"""A batch on its way through the model, as a client's `loss` sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from conf.errors import BadInputError
from task.models.weights import Weights


@dataclass(frozen=True)
class Batch:
    """Some rows after their forward pass, as `Client.loss` gets them."""

    inputs: Tensor | tuple[Tensor, ...]
    """What the model was given. For text, its tokens and their offsets."""
    labels: Tensor
    """As the Objective encodes them."""
    outputs: Tensor
    """The model's logits, or its predicted numbers."""
    loss: Tensor
    """The task's own mean loss."""
    _features: Tensor | None = field(repr=False)
    _rerun: Callable[[Weights], "Batch"] = field(repr=False)
    _loss_function: Callable[[Tensor, Tensor], Tensor] = field(repr=False)

    @property
    def features(self) -> Tensor:
        """What enters the head."""
        if self._features is None:
            raise BadInputError(
                "the model's head is not a layer that it calls, so it has no features; "
                "name one with model.head"
            )
        return self._features

    def loss_of(self, outputs: Tensor) -> Tensor:
        """Return the task's own mean loss, had these been the outputs."""
        return self._loss_function(outputs, self.labels)

    def frozen(self, weights: Weights) -> "Batch":
        """Return these rows under other weights, in evaluation mode and without gradients."""
        return self._rerun(weights)


Loss = Callable[[Batch], Tensor]
