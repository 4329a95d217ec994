"""`undrift predict`: label new examples with a run's model."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from conf.compose import amend
from conf.errors import BadInputError
from conf.overrides import Overrides
from task.data.readers import FILE_KEYS, read_new
from task.export import Exported
from task.objectives.lookup import require
from task.predictor import Predictor
from task.training.trainer import Trainer
from undrift.cells import as_text

READING_KEYS = (*FILE_KEYS, "task.id")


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
    outputs = (exported.predictor or Predictor([trainer.initial])).outputs(trainer, examples)
    columns = dict(trainer.objective.columns(outputs))
    details = trainer.objective.probabilities(outputs) if probabilities else {}
    for name, column in [*dict[str, Any](copied).items(), *details.items()]:
        columns[f"{name}_" if name in columns else name] = column
    return Predictions(columns, trainer.objective.number_format)
