"""`undrift predict`: label new examples with a run's model."""

import csv
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from torch import nn

from conf.compose import amend
from conf.errors import BadInputError
from conf.overrides import Overrides
from task.cells import as_text
from task.data.readers import FILE_KEYS, read_new
from task.export import Exported
from task.objectives.base import Request
from task.objectives.lookup import require
from task.predictor import Predictor
from task.training.schedule import chunks
from task.training.trainer import Trainer

OUTPUTS_AT_ONCE = 2**25
READING_KEYS = (
    *FILE_KEYS,
    "task.id",
    "task.max_new_tokens",
    "task.text",
    "task.prompt",
    "task.messages",
)


@dataclass(frozen=True)
class Predictions:
    columns: Mapping[str, Sequence[Any] | np.ndarray]
    number_format: str

    def write(self, output: TextIO) -> None:
        rows = zip(*([*map(self._cell, column)] for column in self.columns.values()), strict=True)
        csv.writer(output, lineterminator="\n").writerows([map(as_text, self.columns), *rows])

    def _cell(self, value: object) -> str:
        is_number = isinstance(value, float | np.floating)
        return format(value, self.number_format) if is_number else as_text(str(value))


def predict(
    exported: Exported, source: Any, overrides: Overrides, probabilities: bool = False
) -> Predictions:
    """`source` is a path, or a data frame."""
    for key in overrides.keys() - READING_KEYS:
        raise BadInputError(
            f"{key} cannot change when predicting; only {', '.join(READING_KEYS)} can"
        )
    config, signature = amend(exported.config, overrides), exported.signature
    if probabilities:
        require(config.task, "probabilities", "--probabilities", "classes")
    examples, copied = read_new(config.task, source, signature, exported.tokenizer)
    trainer = Trainer.for_run(config.training, signature, "auto", model=exported.model)
    predictor, objective = exported.predictor or Predictor([trainer.initial]), trainer.objective

    def first_model() -> nn.Module:
        trainer.layout.write(predictor.models[0])
        return trainer.model

    answers, chances = [], []
    for rows in chunks(np.arange(len(examples)), max(1, OUTPUTS_AT_ONCE // objective.outputs)):
        part = examples.select(rows)
        compute = functools.partial(predictor.outputs, trainer, part)
        request = Request(part, compute, first_model, len(predictor.models), exported.tokenizer)
        answers.append(objective.respond(request))
        chances.append(objective.probabilities(request.outputs) if probabilities else {})
    columns, details = _joined(answers), _joined(chances)
    for name, column in [*dict[str, Any](copied).items(), *details.items()]:
        columns[f"{name}_" if name in columns else name] = column
    return Predictions(columns, objective.number_format)


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        name: np.concatenate([part[name] for part in parts])
        if isinstance(first, np.ndarray)
        else [value for part in parts for value in part[name]]
        for name, first in parts[0].items()
    }
