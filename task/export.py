"""A trained model with all that is needed to use it offline."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from safetensors import SafetensorError
from torch import nn

from conf.errors import BadInputError
from conf.schema import Config
from conf.validation import validate
from task.data.signature import Signature
from task.files import Arrays, load_state, save_state, write_atomically, write_json
from task.models import build_model
from task.models.weights import Weights
from task.predictor import Predictor
from task.training.trainer import Trainer

FORMAT_VERSION = 1
TOKENIZER = "tokenizer.json"
PREDICTOR = "predictor.safetensors"
_MODEL = "model."


@dataclass(frozen=True)
class Outcome:
    """What training leaves, for the run folder, a site or a new user."""

    weights: Weights | None
    """Of model.safetensors. None where the strategy has no global model."""
    predictor: Predictor | None
    """What predicts, if that is not those weights alone."""

    @classmethod
    def of(cls, weights: Weights, predictor: Predictor, has_model: bool = True) -> Self:
        is_plain = len(predictor.models) == 1 and predictor.models[0] is weights
        return cls(weights if has_model else None, None if is_plain else predictor)

    def sections(self) -> Arrays:
        sections = self.predictor.sections() if self.predictor else {}
        return sections | (self.weights.sections(_MODEL) if self.weights else {})

    @classmethod
    def from_sections(cls, sections: Arrays) -> Self:
        predictor, has_model = Predictor.from_sections(sections), f"{_MODEL}trainable" in sections
        weights = Weights.from_sections(sections, _MODEL) if has_model else None
        return cls(weights, predictor if predictor.models else None)


@dataclass(frozen=True)
class Exported:
    model: nn.Module
    config: Config
    signature: Signature
    tokenizer: str | None
    predictor: Predictor | None
    """What predicts, if that is not `model` as it stands."""
    has_model: bool
    """False where the strategy has no global model, so that `model` is only the initial one."""


def export_model(
    folder: Path,
    outcome: Outcome,
    trainer: Trainer,
    config: Config,
    signature: Signature,
    tokenizer: str | None,
) -> None:
    if tokenizer:
        write_atomically(folder / TOKENIZER, tokenizer)
    description = {
        "format_version": FORMAT_VERSION,
        "config": config.model_dump() | {"out": None, "resume": None},
        "signature": signature.model_dump(),
        "architecture": getattr(trainer.model, "architecture", None),
        "has_model": outcome.weights is not None,
    }
    if outcome.predictor:
        save_state(folder / PREDICTOR, outcome.predictor.sections())
    else:
        (folder / PREDICTOR).unlink(missing_ok=True)
    write_json(folder / "model.json", description)
    if outcome.weights:
        trainer.layout.write(outcome.weights)
        # Copies, because safetensors refuses tied weights that share memory.
        tensors = {n: t.cpu().contiguous().clone() for n, t in trainer.model.state_dict().items()}
        write_atomically(folder / "model.safetensors", safetensors.torch.save(tensors))


def import_model(folder: Path) -> Exported:
    if not (folder / "model.json").is_file():
        raise BadInputError(f"{folder} holds no finished model: it has no model.safetensors")
    try:
        description = json.loads((folder / "model.json").read_bytes())
        check_format(folder, description["format_version"])
        config, signature = (
            validate(Config, description["config"]),
            Signature(**description["signature"]),
        )
        has_model = description.get("has_model", True)
        model = build_model(config, signature, description["architecture"] if has_model else None)
        if has_model:
            model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        tokenizer = (folder / TOKENIZER).read_text("utf-8") if signature.encoding else None
        is_mixed = (folder / PREDICTOR).exists()
        predictor = Predictor.from_sections(load_state(folder / PREDICTOR)) if is_mixed else None
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise unreadable(folder, error) from None
    return Exported(model, config, signature, tokenizer, predictor, has_model)


def check_format(folder: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise BadInputError(
            f"{folder} has format {version}, but this Undrift reads {FORMAT_VERSION}"
        )


def unreadable(folder: Path, error: Exception) -> BadInputError:
    cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return BadInputError(f"{folder} is not a readable run folder ({cause})")
