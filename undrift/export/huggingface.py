"""A folder that `from_pretrained` and `pipeline` open, and that answers as `undrift predict`."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from conf import schema
from conf.errors import BadInputError
from task import hub
from task.data.tokenizing import open_tokenizer
from task.export import Exported
from task.models.pretrained.base import Pretrained
from task.models.pretrained.images import ImageClassifier
from task.models.pretrained.language import LanguageModel
from task.models.pretrained.text import TransformerClassifier
from task.models.weights import Layout
from task.objectives.lookup import objective_for, require
from undrift.export import mean_pooling

BICUBIC = 3
"""In Pillow's numbering."""
_TASKS: dict[type, tuple[str, str]] = {
    TransformerClassifier: ("text-classification", "AutoModelForSequenceClassification"),
    ImageClassifier: ("image-classification", "AutoModelForImageClassification"),
    LanguageModel: ("text-generation", "AutoModelForCausalLM"),
}


def write(exported: Exported, out: Path, as_adapter: bool = False) -> str:
    """Return a line that says how to open the folder."""
    config, model = exported.config, _one_model(exported)
    require(config.task, "for_transformers", "this export", "outputs that transformers knows")
    exported.require_probabilities("this export")
    described, scale, shift = objective_for(config.task, exported.signature).for_transformers()
    if "id2label" in described:
        described["label2id"] = {name: n for n, name in described["id2label"].items()}
        _rescale(model.get_submodule(Layout(model).head), scale, shift)
    model.network.config.update(described)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        (folder := Path(scratch, out.name)).mkdir()
        _write_preprocessing(exported, model, folder)
        if as_adapter:
            options = _write_adapter(exported, model, folder, described)
            options += [f"tokenizer={str(out)!r}"] * bool(exported.tokenizer)
        else:
            options = _write_whole(model, folder)
        folder.replace(out)
    arguments = "".join(f", {option}" for option in options)
    return (
        f"Open it with transformers.pipeline({_TASKS[type(model)][0]!r}, {str(out)!r}{arguments})"
    )


def _one_model(exported: Exported) -> Pretrained:
    if not isinstance(exported.model, Pretrained):
        raise BadInputError(
            f"only model=transformer goes back to transformers, and this is "
            f"model={exported.config.model.name}; try --format onnx"
        )
    model = copy.deepcopy(exported.model).cpu().float().eval()
    if exported.predictor:
        if len(models := exported.predictor.models) > 1:
            raise BadInputError(
                f"this predictor mixes {len(models)} models, and a folder holds one"
            )
        Layout(model).write(models[0])
    return model


@torch.no_grad()
def _rescale(head: Any, scale: Any, shift: Any) -> None:
    scale, shift = (torch.tensor(values).float().view(-1) for values in (scale, shift))
    head.weight.mul_(scale[:, None])
    if head.bias is not None:
        head.bias.mul_(scale).add_(shift)
    elif shift.any():
        raise BadInputError("this model's head has no bias to undo scaling or class weights with")


def _write_preprocessing(exported: Exported, model: Pretrained, folder: Path) -> None:
    task, origin = exported.config.task, model.origin
    if isinstance(model, ImageClassifier):
        processor = {"image_processor_type": "ViTImageProcessor", "resample": BICUBIC}
        processor |= {"size": {"height": model.size, "width": model.size}, "do_convert_rgb": True}
        processor |= {"image_mean": origin.mean, "image_std": origin.std}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
        return
    assert isinstance(task, schema.Tokenised)
    tokenizer = open_tokenizer(str(exported.tokenizer))
    if isinstance(model, TransformerClassifier):
        tokenizer.model_max_length = min(task.max_tokens, model.positions or task.max_tokens)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.pad_id)
    else:
        stops = list(dict.fromkeys([tokenizer.eos_token_id, *origin.stop_tokens]))
        model.network.generation_config = hub.library().GenerationConfig(
            eos_token_id=stops, pad_token_id=stops[0], do_sample=False
        )
        model.network.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_whole(model: Pretrained, folder: Path) -> list[str]:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    if isinstance(model, TransformerClassifier) and model.pooling == "mean":
        return mean_pooling.write(model, folder)
    model.network.save_pretrained(folder)
    return []


def _write_adapter(
    exported: Exported, model: Pretrained, folder: Path, described: dict[str, Any]
) -> list[str]:
    import peft  # slow to import

    settings, network = exported.config.model, model.network
    assert isinstance(settings, schema.Transformer)
    if settings.train != "lora":
        raise BadInputError(f"--adapter needs model.train=lora, not {settings.train}")
    if getattr(model, "pooling", "") == "mean":
        raise BadInputError(
            f"{settings.pretrained} has no mean-pooled head for an adapter to fill; leave out "
            "--adapter, or train with model.pooling=cls"
        )
    heads = {
        name: child
        for name, child in network.named_children()
        if described and child is not network.base_model and any(True for _ in child.parameters())
    }
    adapter = network.peft_config["default"]
    adapter.base_model_name_or_path, adapter.revision = settings.pretrained, model.origin.revision
    tensors = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
    tensors |= nn.ModuleDict(heads).state_dict()
    adapter.modules_to_save, adapter.inference_mode = list(heads) or None, True
    adapter.save_pretrained(str(folder))
    named = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
    _check_base(model, settings.pretrained)
    # An adapter has no config of its own to hold these.
    names = {key: described[key] for key in ("id2label", "problem_type") if key in described}
    return [f"model_kwargs={names!r}"] if names else []


def _check_base(model: Pretrained, name: str) -> None:
    """The frozen weights may have come from `init`, or been drawn for a part that was missing."""
    with hub.explained("the model", name, "leave out --adapter"):
        loader = getattr(hub.library(), _TASKS[type(model)][1])
        base = loader.from_pretrained(name, revision=model.origin.revision, use_safetensors=True)
    theirs = base.base_model.state_dict()
    for key, tensor in model.network.base_model.state_dict().items():
        other = theirs.get(key.replace(".base_layer", ""))
        if other is not None and not torch.allclose(other.float(), tensor.float(), rtol=0.01):
            raise BadInputError(f"{name} lacks this run's frozen weights; leave out --adapter")
