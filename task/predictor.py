"""What answers for a client or a federation: one model, or several and a rule to mix them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.files import Arrays
from task.models.weights import Weights
from task.objectives.base import Objective
from task.objectives.defaults import mean_outputs
from task.training.trainer import Trainer


@dataclass(frozen=True)
class Predictor:
    """Mixes its models' probabilities: equally, by a gate, or by the first one's confidence."""

    models: Sequence[Weights]
    """The weights of each model."""
    gate: Weights | None = None
    """A network with an output for each model."""
    temperature: float | None = None
    """If set, the first of two models gets the share of its confidence at this temperature."""
    mixes_logits: bool = False
    """Whether to average the models' logits in place of their probabilities."""

    def outputs(self, trainer: Trainer, examples: Examples) -> np.ndarray:
        """Return logits, or the numbers that are predicted."""
        if len(self.models) == 1:
            return trainer.predict(self.models[0], examples)
        each = torch.stack([torch.from_numpy(trainer.predict(m, examples)) for m in self.models])
        gate = None
        if self.gate is not None:
            gate = torch.from_numpy(trainer.with_classes(len(each)).predict(self.gate, examples))
        return self.mixed(trainer.objective, each, gate).numpy()

    def mixed(self, objective: Objective, each: Tensor, gate: Tensor | None) -> Tensor:
        """Return one output from those of `each` model, and of the gate if there is one."""
        shares = torch.full(each.shape[:2], 1 / len(self.models))
        if gate is not None:
            shares = gate.softmax(1).T
        elif self.temperature is not None:
            confidence = objective.confidence(each[0], self.temperature)
            shares = torch.stack([confidence, 1 - confidence])
        return mean_outputs(each, shares) if self.mixes_logits else objective.mix(each, shares)

    def sections(self) -> Arrays:
        named = {str(n): model for n, model in enumerate(self.models)}
        named |= {} if self.gate is None else {"gate": self.gate}
        sections = {k: v for n, model in named.items() for k, v in model.sections(f"{n}.").items()}
        if self.temperature is not None:
            sections["temperature"] = np.array(self.temperature)
        if self.mixes_logits:
            sections["mixes_logits"] = np.array(1)
        return sections

    @classmethod
    def from_sections(cls, sections: Mapping[str, np.ndarray]) -> "Predictor":
        count = sum(name.endswith(".trainable") and name[0].isdecimal() for name in sections)
        return cls(
            [Weights.from_sections(sections, f"{n}.") for n in range(count)],
            Weights.from_sections(sections, "gate.") if "gate.trainable" in sections else None,
            float(sections["temperature"]) if "temperature" in sections else None,
            "mixes_logits" in sections,
        )

    def is_only(self, weights: Weights) -> bool:
        return len(self.models) == 1 and self.models[0] is weights

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.sections().values())

    def sha256(self) -> bytes:
        return hashlib.sha256(b"".join(a.tobytes() for a in self.sections().values())).digest()
