"""The models. Each takes a batch's inputs and returns one row of outputs per example."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from conf import schema
from conf.errors import BadInputError
from task.data.signature import Signature
from task.models import vision
from task.models.dense import FlatLinear, Mlp
from task.models.pretrained import build_pretrained
from task.models.probing import probe_structure, size_lazy_layers
from task.models.text import BagClassifier, GruClassifier
from task.models.weights import ModelStructure
from task.objectives.base import Objective
from task.seeds import stream
from task.targets import call_target, find_target

MAX_WEIGHTS = 250_000_000
SMALLEST_IMAGE = 16


def build_model(
    settings: schema.TrainingSettings,
    signature: Signature,
    outputs: int,
    architecture: str | None = None,
    draw: int = 0,
) -> nn.Module:
    """Return the initial model, which the seed alone fixes, or another `draw` of it."""
    random = stream(settings.seed, "weights", draw)
    has_bias = not isinstance(settings.task, schema.Regression)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        model = _construct(settings, signature, outputs, has_bias, architecture)
        size_lazy_layers(model, signature)
    _check_count(sum(weight.numel() for weight in model.parameters() if weight.requires_grad))
    return model


def load_initial(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load the state dict of `init`, which must be this very model's."""
    own = model.state_dict()
    for name in sorted(own.keys() | tensors.keys()):
        theirs, ours = (
            list(each[name].shape) if name in each else "none" for each in (tensors, own)
        )
        if theirs != ours:
            raise BadInputError(
                f"init is of another model: for {name} it has {theirs}, and this run's has {ours}"
            )
    model.load_state_dict(tensors)


def find_structure(
    settings: schema.TrainingSettings, signature: Signature, objective: Objective, model: nn.Module
) -> ModelStructure:
    """Our own models list their head last, and have no constant buffer."""
    block, structure = settings.model, ModelStructure()
    if isinstance(block, schema.CustomModel) and settings.probe_model:
        build = functools.partial(build_model, settings, signature, objective.outputs)
        structure = probe_structure(build, signature, objective)
    if isinstance(settings.task, schema.Generate):  # whose last layer is often its first too
        structure = ModelStructure(head="")
    head, taken = getattr(block, "head", None), _takes_head(block)
    if head is None or taken == "by name":
        return structure
    layers = {
        name: module
        for name, module in model.named_modules()
        if name and any(weight.requires_grad for weight in module.parameters())
    }
    if str(head) in layers and (not taken or settings.probe_model):
        return replace(structure, head=str(head))
    if taken:
        return structure
    raise BadInputError(
        f"model.head={head} is not a module with trainable weights; the model has "
        + (", ".join(list(layers)[-10:]) or "only itself")
    )


def _takes_head(settings: schema.Model) -> Literal["by name", "among others", None]:
    """Whether a user's class has a parameter that `model.head` goes to."""
    if not isinstance(settings, schema.CustomModel):
        return None
    parameters = inspect.signature(find_target(settings.target_)).parameters
    if "head" in parameters:
        return "by name"
    return "among others" if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else None


def _construct(
    training: schema.TrainingSettings,
    signature: Signature,
    outputs: int,
    has_bias: bool,
    architecture: str | None,
) -> nn.Module:
    settings, width = training.model, signature.width
    match settings:
        case schema.Linear():
            return FlatLinear(width, outputs, bias=has_bias)
        case schema.Mlp(hidden=hidden):
            _check_count(width * hidden)
            return Mlp(width, hidden, outputs)
        case schema.Bag(embedding=size, embedding_scale=scale, min_tokens=least):
            _check_count(width * size)
            return BagClassifier(width, size, scale, outputs, least)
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
            return build_pretrained(training, signature, outputs, architecture)
        case schema.CustomModel():
            return _custom(settings, signature, outputs)


def _custom(settings: schema.CustomModel, signature: Signature, outputs: int) -> nn.Module:
    kind = find_target(settings.target_)
    # Only a module class: a stored model names this, and must not be able to call anything else.
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise BadInputError(f"{settings.target_} is not a subclass of torch.nn.Module")
    offered = {"input_shape": signature.shape, "in_features": signature.width}
    offered |= dict.fromkeys(("out_features", "num_classes"), outputs)
    model: nn.Module = call_target(
        kind, settings, offered, ours=() if _takes_head(settings) else ["head"]
    )
    return model


def _check_count(weights: int) -> None:
    # A model and a variate, at 4 bytes a weight, must fit one 2 GiB Flower message.
    if not 0 < weights <= MAX_WEIGHTS:
        raise BadInputError(
            f"the model has {weights:,} trainable weights; it may have 1 to {MAX_WEIGHTS:,}"
        )
