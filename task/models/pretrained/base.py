"""What all pretrained models share: which weights train, and a head over fixed features."""

import weakref
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from conf.schema import Transformer
from task.data.signature import Origin
from task.models.pretrained.loading import Source

_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_SCANNED = ("x_proj", "dt_proj", "out_proj")
"""Mamba's scan reads these layers' weights and never calls them, so it would miss an adapter."""

_frozen = weakref.WeakValueDictionary[str, nn.Parameter]()


class Pretrained(nn.Module):
    network: Any
    """The `transformers` model."""
    architecture: str
    """Its config, from which a finished run's model is built without the hub."""
    origin: Origin
    head_layers: list[nn.Module]
    """Empty unless only the head trains, so that an example's `features` never change."""

    def configure_training(self, source: Source, **facts: Any) -> None:
        """Decide what trains, and pin the rest. `facts` go to the `Origin`."""
        settings, network = source.settings, self.network
        self.architecture = network.config.to_json_string(use_diff=False)
        if settings.train == "head":
            network.base_model.requires_grad_(False)
        elif settings.train == "lora":
            self._add_lora(settings.lora_rank, (source.origin or Origin(**facts)).keeps_output)
        self._freeze(settings)
        self._kept_in_eval = [m for m in self.modules() if _is_frozen_norm(m)]
        for norm in self._kept_in_eval:  # as frozen weights, its statistics never travel
            for name, buffer in list(norm.named_buffers()):
                setattr(norm, name, nn.Parameter(buffer, requires_grad=False))
        self.head_layers = []
        if settings.train == "head":
            self.head_layers, self._kept_in_eval = (
                [m for m in self.modules() if _trains(m)],
                [network],
            )
        for module in self.modules():
            if isinstance(module, nn.Dropout) and not settings.dropout:
                module.p = 0.0
        if settings.gradient_checkpointing and settings.train != "head":
            with source.explained():
                network.gradient_checkpointing_enable({"use_reentrant": False})
                network.disable_input_require_grads()  # which only the reentrant kind needs
        self.origin = source.pinned(self, **facts)

    def train(self, mode: bool = True) -> Self:
        if not self.head_layers or self.network.training:  # a walk costs more than a head's step
            super().train(mode)
            for module in self._kept_in_eval:
                module.eval()
        self.training = mode
        return self

    def share_frozen(self) -> None:
        """Hold frozen weights in the same memory as this process's other models that have them."""
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                continue
            key = f"{self.origin.digest} {weight.device} {name}"
            if (other := _frozen.get(key)) is not None and torch.equal(other, weight):
                weight.data = other.data
            _frozen[key] = weight

    def features(self, *inputs: Tensor) -> Tensor:
        """Return what enters the first of the `head_layers`."""
        entered: list[Tensor] = []
        with self.head_layers[0].register_forward_pre_hook(lambda _, given: entered.extend(given)):
            self(*inputs)
        return entered[0]

    def from_features(self, features: Tensor) -> Tensor:
        if len(self.head_layers) == 1:
            return self.head_layers[0](features)
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        # What lies between a head's layers is known only to the network's own forward.
        body, given = self.network.base_model, BaseModelOutputWithPooling(features[:, None])
        body.forward = lambda *_, **__: given
        try:
            return self.network().logits
        finally:
            del body.forward

    def _add_lora(self, rank: int, keeps_output: bool) -> None:
        import peft  # slow to import
        from transformers.pytorch_utils import Conv1D

        body, frozen = (
            set(self.network.base_model.modules()),
            {*self.network.base_model.parameters()},
        )
        head = [weight for weight in self.network.parameters() if weight not in frozen]
        named = {name: module for name, module in self.network.named_modules() if module in body}
        layers = {n: m for n, m in named.items() if isinstance(m, nn.Linear | Conv1D)} or {
            n: m for n, m in named.items() if isinstance(m, nn.Conv2d) and m.groups == 1
        }
        if self.network.config.model_type in _MAMBAS:
            layers = {n: m for n, m in layers.items() if n.rpartition(".")[2] not in _SCANNED}
        is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
        adapters = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=is_transposed
        )
        self.network = peft.inject_adapter_in_model(adapters, self.network)
        for weight in head:
            weight.requires_grad_(not keeps_output)

    def _freeze(self, settings: Transformer) -> None:
        trainable = {name: w for name, w in self.named_parameters() if w.requires_grad}
        for pattern in settings.freeze:
            names = [name for name in trainable if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
            if not names:
                raise BadInputError(
                    f"model.freeze={pattern} matches none of the weights that "
                    f"model.train={settings.train} trains, such as {', '.join([*trainable][:3])}"
                )
            for name in names:
                trainable[name].requires_grad_(False)


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters(recurse=False))


def _is_frozen_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and not _trains(module)


def padded(tokens: Tensor, offsets: Tensor, pad_id: int) -> tuple[Tensor, Tensor]:
    """Return texts that lie end to end as rows, and which places of those hold tokens."""
    lengths = offsets.diff()
    mask = (torch.arange(int(lengths.max())) < lengths.unsqueeze(1)).to(tokens.device)
    return tokens.new_full(mask.shape, pad_id).masked_scatter(mask, tokens), mask


def check_vocabulary(source: Source, network: Any, tokens: int) -> None:
    if network.get_input_embeddings().num_embeddings < tokens:
        raise BadInputError(f"task.tokenizer has more tokens than {source.name} knows")


def positions_of(network: Any) -> int | None:
    """Return the most tokens that a text may have, if there is a limit."""
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts on from there
    limit = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None
