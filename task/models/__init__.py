"""The models. Each takes a batch's inputs and returns one row of outputs per example."""

import torch
from torch import nn

from conf import schema
from conf.errors import BadInputError
from task.data.signature import Signature
from task.models import vision
from task.models.dense import FlatLinear, Mlp
from task.models.text import BagClassifier, GruClassifier
from task.models.transformer import TransformerClassifier
from task.seeds import stream
from task.targets import call_target, find_target

MAX_WEIGHTS = 250_000_000
SMALLEST_IMAGE = 16


def build_model(
    config: schema.Config, signature: Signature, architecture: str | None = None, draw: int = 0
) -> nn.Module:
    """Return the initial model, which the seed alone fixes, or another `draw` of it."""
    random = stream(config.seed, "weights", draw)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        model = _construct(config, signature, architecture)
    _check_count(sum(weight.numel() for weight in model.parameters() if weight.requires_grad))
    return model


def _construct(config: schema.Config, signature: Signature, architecture: str | None) -> nn.Module:
    settings, width, outputs = config.model, signature.width, signature.outputs
    match settings:
        case schema.Linear():
            return FlatLinear(width, outputs, bias=not isinstance(config.task, schema.Regression))
        case schema.Mlp(hidden=hidden):
            _check_count(width * hidden)
            return Mlp(width, hidden, outputs)
        case schema.Bag(embedding=size, embedding_scale=scale):
            _check_count(width * size)
            return BagClassifier(width, size, scale, outputs)
        case schema.Gru(embedding=size, embedding_scale=scale, hidden=hidden):
            _check_count(width * size + 3 * hidden * (size + hidden))
            return GruClassifier(width, size, scale, hidden, outputs)
        case schema.Convolutional(name=name, norm=norm):
            if (
                len(signature.shape) != 3
                or not SMALLEST_IMAGE <= signature.shape[1] == signature.shape[2]
            ):
                raise BadInputError(
                    f"model={name} needs square images of {SMALLEST_IMAGE} pixels or more"
                )
            if name.startswith("resnet"):
                return vision.resnet(
                    signature.shape, outputs, norm, int(name.removeprefix("resnet"))
                )
            build = {"lenet": vision.lenet, "cnn": vision.cnn, "mobilenet": vision.mobilenet}[name]
            return build(signature.shape, outputs, norm)
        case schema.Transformer():
            model = TransformerClassifier(settings, outputs, architecture)
            if model.vocabulary < width:
                raise BadInputError(
                    f"task.tokenizer has more tokens than {settings.pretrained} knows"
                )
            return model
        case schema.CustomModel():
            return _custom(settings, signature)


def _custom(settings: schema.CustomModel, signature: Signature) -> nn.Module:
    kind = find_target(settings.target_)
    # Only a module class: a stored model names this, and must not be able to call anything else.
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise BadInputError(f"{settings.target_} is not a subclass of torch.nn.Module")
    offered = {"input_shape": signature.shape, "in_features": signature.width}
    offered |= dict.fromkeys(("out_features", "num_classes"), signature.outputs)
    model: nn.Module = call_target(kind, settings, offered)
    return model


def _check_count(weights: int) -> None:
    # A model and a variate, at 4 bytes a weight, must fit one 2 GiB Flower message.
    if not 0 < weights <= MAX_WEIGHTS:
        raise BadInputError(
            f"the model has {weights:,} trainable weights; it may have 1 to {MAX_WEIGHTS:,}"
        )
