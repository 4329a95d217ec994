"""Any Hugging Face sequence classifier: whole, head only, or with LoRA."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from conf.schema import Transformer


class TransformerClassifier(nn.Module):
    def __init__(self, settings: Transformer, outputs: int, architecture: str | None) -> None:
        """Load the pretrained weights, or with a stored `architecture`, only build their shapes."""
        super().__init__()
        network = _load(settings.pretrained, outputs, architecture)
        if network.config.get_text_config().pad_token_id is None:  # decoders find the end by it
            network.config.get_text_config().pad_token_id = network.config.eos_token_id
        self.pad_id: int = network.config.get_text_config().pad_token_id or 0
        self.architecture: str = network.config.to_json_string(use_diff=False)
        self.vocabulary: int = network.get_input_embeddings().num_embeddings
        if settings.train == "head":
            network.base_model.requires_grad_(False)
        elif settings.train == "lora":
            network = _with_lora(network, settings.lora_rank)
        self.network = network

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        lengths = offsets.diff()
        mask = (torch.arange(int(lengths.max())) < lengths.unsqueeze(1)).to(tokens.device)
        padded = tokens.new_full(mask.shape, self.pad_id).masked_scatter(mask, tokens)
        return self.network(input_ids=padded, attention_mask=mask.long()).logits


def _load(name: str, outputs: int, architecture: str | None) -> Any:
    import transformers  # slow to import

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    classifier = transformers.AutoModelForSequenceClassification
    options = {"dtype": torch.float32, "trust_remote_code": False}
    if architecture:
        return classifier.from_config(
            transformers.AutoConfig.for_model(**json.loads(architecture)), **options
        )
    try:
        return classifier.from_pretrained(
            name, num_labels=outputs, ignore_mismatched_sizes=True, use_safetensors=True, **options
        )
    except Exception as error:  # the hub's client has no one base class for its failures
        raise BadInputError(
            f"cannot load the model {name} ({type(error).__name__}). Without the Hugging Face hub, "
            "put its config.json, model.safetensors and tokenizer files in a folder, and pass "
            "model.pretrained=FOLDER"
        ) from None


def _with_lora(network: Any, rank: int) -> Any:
    import peft  # slow to import
    from transformers.pytorch_utils import Conv1D

    body = set(network.base_model.modules())
    layers = {
        n: m for n, m in network.named_modules() if m in body and isinstance(m, nn.Linear | Conv1D)
    }
    head = [
        parameter
        for parameter in network.parameters()
        if parameter not in {*network.base_model.parameters()}
    ]
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    adapters = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=is_transposed
    )
    network = peft.inject_adapter_in_model(adapters, network)
    for parameter in head:
        parameter.requires_grad_(True)
    return network
