"""Find the predictions in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from conf.errors import BadInputError
from task.objectives.base import Objective


def predictions(returned: Any, objective: Objective) -> Tensor:
    if not isinstance(returned, Tensor):
        returned = returned[place_of_predictions(returned, objective)]
    return objective.shaped(returned)


def features_of(head: nn.Module, entered: Tensor) -> Tensor:
    """A linear head may flatten what it is given."""
    is_flattened = isinstance(head, nn.Linear) and entered.shape[-1] != head.in_features
    return (entered.flatten(1) if is_flattened else entered).float()


def place_of_predictions(returned: Any, objective: Objective) -> int | str:
    """Return `logits`, or else the first item of a tuple or mapping that has the right width."""
    items: dict[Any, Any] = {}
    if isinstance(returned, Mapping | Sequence):
        items = dict(returned.items() if isinstance(returned, Mapping) else enumerate(returned))
    tensors = {key: item for key, item in items.items() if isinstance(item, Tensor) and item.ndim}
    fitting = [k for k in tensors if objective.shaped(tensors[k]).shape[-1] == objective.outputs]
    if not fitting:
        raise BadInputError(
            f"the model returns a {type(returned).__name__} that has no tensor of "
            f"{objective.outputs} outputs for each example"
        )
    return min(fitting, key=lambda k: (k != "logits", tensors[k].shape[-1] != objective.outputs))
