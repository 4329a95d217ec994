"""Write a mean-pooled classifier for `transformers`, whose own classifiers read one token.

A BERT gets one more layer, which attends to all tokens alike and so leaves their mean at the first.
Other architectures get a short file of code.
"""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from task import hub
from task.models.pretrained.text import TransformerClassifier

GAIN = 2.0**20
"""Drowns the first token's own state, which the added layer's residual keeps."""
SQUEEZE = 2.0**-12
"""Keeps the head's tanh where it is straight."""
_BERT, _ROBERTA = ("bert.pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj")
_HEADS = {"bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
_CODE = Path(__file__).parents[1] / "templates" / "mean_pooled.py.txt"


def write(model: TransformerClassifier, folder: Path) -> list[str]:
    """Return the arguments that opening the folder needs."""
    if model.network.config.model_type in _HEADS:
        _with_averaging_layer(model).save_pretrained(folder)
        return []
    body = json.loads(model.network.config.to_json_string(use_diff=False))
    config = {key: body[key] for key in ("id2label", "label2id", "problem_type")}
    config |= {"model_type": "mean_pooled", "architectures": ["MeanPooled"], "body": body}
    config["auto_map"] = {
        "AutoConfig": "mean_pooled.MeanPooledConfig",
        "AutoModelForSequenceClassification": "mean_pooled.MeanPooled",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "mean_pooled.py").write_bytes(_CODE.read_bytes())
    safetensors.torch.save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    return ["trust_remote_code=True"]


@torch.no_grad()
def _with_averaging_layer(model: TransformerClassifier) -> Any:
    config = copy.deepcopy(model.network.config)
    config.num_hidden_layers += 1
    with torch.random.fork_rng(devices=[]):
        network = hub.library().AutoModelForSequenceClassification.from_config(config)
    network.base_model.load_state_dict(model.network.state_dict(), strict=False)
    added, same = network.base_model.encoder.layer[-1], torch.eye(config.hidden_size)
    for name, weight in added.named_parameters():
        weight.fill_(name.endswith("LayerNorm.weight"))
    added.attention.self.value.weight.copy_(same)
    added.attention.output.dense.weight.copy_(GAIN * same)
    squeezing, last = map(network.get_submodule, _HEADS[config.model_type])
    squeezing.weight.copy_(SQUEEZE * same)
    squeezing.bias.zero_()
    last.weight.copy_(model.head.weight / SQUEEZE)
    last.bias.copy_(model.head.bias)
    return network
