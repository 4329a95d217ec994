"""Find the weights of `local.class_weights`, which a model's probabilities must be freed of."""

import copy
from collections.abc import Sequence

import torch

from conf.schema import Config
from task.data.signature import Signature
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.lookup import objective_for
from task.objectives.scoring import dummy_labels


def weighs(objective: Objective) -> bool:
    """Whether its loss differs under two sets of label counts."""
    labels, classes = torch.from_numpy(dummy_labels(objective)), len(objective.classes)
    outputs = torch.arange(len(labels) * objective.outputs).view(len(labels), -1).sin()
    one, other = (
        _balanced(objective, counts).loss(outputs, labels).item()
        for counts in ([1] * classes, range(1, 9 * classes, 9))
    )
    return not classes or one != other


def weights_of(objective: Objective, counts: Sequence[int]) -> list[float]:
    """Return each class's weight in the loss, or none if an own loss ignores them."""
    if not (isinstance(objective, Classes) and len(counts) == len(objective.classes) > 1):
        return []
    weights = _balanced(objective, counts).row_weights(torch.arange(len(counts)))
    return weights.tolist() if weights is not None and weighs(objective) else []


def with_class_weights(signature: Signature, config: Config, counts: Sequence[int]) -> Signature:
    """`counts` are over all clients' training rows."""
    weights = None
    if config.local.class_weights != "none":
        weights = weights_of(objective_for(config.task, signature), counts)
    return signature.model_copy(update={"class_weights": weights})


def _balanced(objective: Objective, counts: Sequence[int]) -> Objective:
    (probe := copy.copy(objective)).balance(list(counts))
    return probe
