"""A trained model with all that is needed to use it offline."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from conf import formats
from conf.errors import BadInputError
from conf.schema import Config
from conf.validation import listed, validate
from task.data.signature import Signature
from task.documents import read_document, write_document
from task.files import (
    Arrays,
    DamagedError,
    checksum,
    load_state,
    save_state,
    write_atomically,
)
from task.models import build_model
from task.models.weights import Weights
from task.objectives.lookup import objective_for
from task.predictor import Predictor
from task.training.trainer import Trainer

TOKENIZER = "tokenizer.json"
PREDICTOR = "predictor.safetensors"
INITIAL = "init.safetensors"
_FILES = {False: ("model.safetensors", PREDICTOR), True: ("best.safetensors", f"best-{PREDICTOR}")}
"""The weights and any mixing predictor, of the last model and of the best."""
_MODEL = "model."
LOST_WEIGHTS = (
    "this model of release 0.1.0 is apart from its run folder, whose partition.json has the label "
    "counts that undo local.class_weights"
)


@dataclass(frozen=True)
class Outcome:
    """What training leaves, for the run folder, a site or a new user."""

    weights: Weights | None
    """Of model.safetensors. None where the strategy has no global model."""
    predictor: Predictor | None
    """What predicts, if that is not those weights alone."""

    @classmethod
    def of(cls, weights: Weights, predictor: Predictor, has_model: bool = True) -> Self:
        is_plain = predictor.is_only(weights)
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
    unshared: list[str]
    """Tensors that clients kept, which have their initial values in `model`."""
    has_probabilities: bool = True
    """False if it was trained with class weights that are no longer known."""

    def require_probabilities(self, use: str) -> None:
        if not self.has_probabilities:
            raise BadInputError(f"{use} needs probabilities, but {LOST_WEIGHTS}")

    def warn_if_incomplete(self) -> None:
        if self.unshared:
            logging.getLogger("undrift").warning("The clients kept %s", self._lack)

    def refuse_if_incomplete(self) -> None:
        """Its answers would come from values that no training has touched."""
        if self.unshared:
            raise BadInputError(
                f"the clients kept {self._lack}; choose a client's with --client NAME, or adapt "
                "it with `undrift personalize`"
            )

    @property
    def _lack(self) -> str:
        return f"{listed(self.unshared, 3)}, so the global model has only initial values there"


def export_model(
    folder: Path,
    outcome: Outcome,
    trainer: Trainer,
    config: Config,
    signature: Signature,
    tokenizer: str | None,
    unshared: Collection[str] = (),
) -> None:
    if tokenizer:
        write_atomically(folder / TOKENIZER, tokenizer)
    description = {
        "config": config.model_dump() | {"out": None, "resume": None},
        "signature": signature.model_dump(),
        "architecture": getattr(trainer.model, "architecture", None),
        "has_model": outcome.weights is not None,
        "unshared": sorted(unshared),
    }
    write_outcome(folder, outcome, trainer)
    if config.init and not outcome.weights:  # whose frozen weights no seed would give
        trainer.layout.write(trainer.initial)
        write_tensors(folder / INITIAL, trainer.model.state_dict())
    # Without these, the plain weights would answer in silence.
    description["predictors"] = [name for _, name in _FILES.values() if (folder / name).exists()]
    write_document(folder / "model.json", description, formats.RUN)


def write_outcome(folder: Path, outcome: Outcome, trainer: Trainer, best: bool = False) -> None:
    weights, predictor = (folder / name for name in _FILES[best])
    if outcome.predictor:
        save_state(predictor, outcome.predictor.sections())
    else:
        predictor.unlink(missing_ok=True)
    if outcome.weights:
        trainer.layout.write(outcome.weights)
        write_tensors(weights, trainer.model.state_dict())


def write_tensors(path: Path, state: Mapping[str, torch.Tensor]) -> None:
    # Copies, because safetensors refuses tied weights that share memory.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    # The checksum is in the file itself, so that no kill can leave the two apart.
    write_atomically(path, safetensors.torch.save(tensors, {"checksum": _checksum(tensors)}))


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    return checksum({n: t.reshape(-1).view(torch.uint8).numpy() for n, t in tensors.items()})


def initial_tensors(folder: Path, config: Config) -> dict[str, torch.Tensor] | None:
    """Return the folder's copy of `init`."""
    try:
        return read_tensors(folder / INITIAL) if config.init else None
    except (OSError, SafetensorError) as error:
        raise unreadable(folder, error) from None


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Read a state dict, and test its checksum if it has one."""
    tensors = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, framework="pt") as file:
        written = (file.metadata() or {}).get("checksum")
    if written not in (None, _checksum(tensors)):
        raise DamagedError(f"{path} is damaged: its checksum does not match")
    return tensors


def read_tokenizer(folder: Path, signature: Signature) -> str | None:
    if not signature.encoding:
        return None
    content = (folder / TOKENIZER).read_bytes()
    if hashlib.sha256(content).hexdigest() != signature.encoding:
        raise DamagedError(f"{folder / TOKENIZER} is damaged: it is not the run's tokenizer")
    return content.decode()


def described(folder: Path) -> tuple[Config, Signature, dict[str, Any]]:
    """Read model.json."""
    if not (folder / "model.json").is_file():
        raise BadInputError(f"{folder} holds no finished model: it has no model.json")
    try:
        description = read_document(folder / "model.json", formats.RUN)
        config = validate(Config, description["config"])
        return config, Signature(**description["signature"]), description
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise unreadable(folder, error) from None


def import_model(folder: Path, best: bool = False) -> Exported:
    config, signature, description = described(folder)
    weights, mixed = (folder / name for name in _FILES[best])
    try:
        has_model = description.get("has_model", True)
        outputs = objective_for(config.task, signature).outputs
        architecture = description["architecture"] if has_model else None
        model = build_model(config.training, signature, outputs, architecture)
        if tensors := read_tensors(weights) if has_model else initial_tensors(folder, config):
            model.load_state_dict(tensors)
        tokenizer = read_tokenizer(folder, signature)
        is_mixed = mixed.exists() or mixed.name in description.get("predictors", [])
        predictor = Predictor.from_sections(load_state(mixed)) if is_mixed else None
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise unreadable(folder, error) from None
    unshared = description.get("unshared", [])
    return Exported(model, config, signature, tokenizer, predictor, has_model, unshared)


def unreadable(folder: Path, error: Exception) -> BadInputError:
    cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return BadInputError(f"{folder} is not a readable run folder ({cause})")
