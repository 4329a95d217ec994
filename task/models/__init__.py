"""The models. Each takes a batch's inputs and returns one row of logits per example."""

import torch
from torch import nn

from conf import schema
from conf.errors import BadInputError
from task.examples import Signature
from task.models.text import BagClassifier, GruClassifier
from task.seeds import stream

MAX_WEIGHTS = 250_000_000


def build_model(settings: schema.Model, signature: Signature, seed: int) -> nn.Module:
    """Return the initial model, which the seed alone fixes."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(stream(seed, "weights").integers(2**63)))
        return _construct(settings, signature.width, len(signature.classes))


def _construct(settings: schema.Model, width: int, classes: int) -> nn.Module:
    match settings:
        case schema.Linear():
            return nn.Linear(width, classes)
        case schema.Mlp(hidden=hidden):
            return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, classes))
        case schema.Bag(embedding=size, embedding_scale=scale):
            _check_size(width * size)
            return BagClassifier(width, size, scale, classes)
        case schema.Gru(embedding=size, embedding_scale=scale, hidden=hidden):
            _check_size(width * size + 3 * hidden * (size + hidden))
            return GruClassifier(width, size, scale, hidden, classes)


def _check_size(weights: int) -> None:
    # A model and a variate, at 4 bytes a weight, must fit one 2 GiB Flower message.
    if weights > MAX_WEIGHTS:
        raise BadInputError(f"the model has {weights:,} weights; the limit is {MAX_WEIGHTS:,}")
