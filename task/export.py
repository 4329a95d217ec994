"""Write a trained model with all that is needed to use it offline."""

from pathlib import Path

import safetensors.torch
from torch import nn

from conf.schema import Config
from task.examples import Signature
from task.files import write_atomically, write_json

FORMAT_VERSION = 1


def export_model(
    folder: Path, model: nn.Module, config: Config, signature: Signature, tokenizer: str | None
) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "task": config.task.model_dump(exclude={"path"}),
        "model": config.model.model_dump(),
        "signature": signature.model_dump(),
    }
    write_json(folder / "model.json", description)
    if tokenizer:
        write_atomically(folder / "tokenizer.json", tokenizer)
    # Copies, because safetensors refuses tied weights that share memory.
    tensors = {name: t.cpu().contiguous().clone() for name, t in model.state_dict().items()}
    write_atomically(folder / "model.safetensors", safetensors.torch.save(tensors))
