"""`undrift predict`: label new examples with a run's model."""

import csv
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from torch import nn

from conf.errors import BadInputError
from conf.schema import Config, Is
from conf.settings import keys
from conf.validation import counted, listed
from task.cells import as_text
from task.data.spellings import Spellings
from task.export import LOST_WEIGHTS, Exported
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.defaults import PredictionRequest
from task.objectives.lookup import require
from task.objectives.survival import Survival
from task.predictor import Predictor
from task.readers import read_new
from task.training.schedule import chunks
from task.training.trainer import Trainer

log = logging.getLogger("undrift")

OUTPUTS_AT_ONCE = 2**25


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
    exported: Exported, source: Any, overrides: Mapping[str, Any], probabilities: bool = False
) -> Predictions:
    """`source` is a path, or a data frame."""
    allowed = keys(Is.FOR_PREDICT)
    for key in overrides.keys() - allowed:
        raise BadInputError(f"{key} cannot change when predicting; only {', '.join(allowed)} can")
    exported.refuse_if_incomplete()
    reading = {key: value for key, value in overrides.items() if key != "task.positive"}
    config, signature = _amended(exported.config, reading), exported.signature
    if probabilities:
        require(config.task, "probabilities", "--probabilities", "classes")
        exported.require_probabilities("--probabilities")
    new = read_new(config.task, source, signature, exported.tokenizer, config.site_column)
    trainer = Trainer.for_run(config.training, signature, "auto", model=exported.model)
    predictor, objective = exported.predictor or Predictor([trainer.initial]), trainer.objective
    if (event := overrides.get("task.positive")) is not None:
        _name_event(objective, event)

    def first_model() -> nn.Module:
        trainer.layout.write(predictor.models[0])
        return trainer.model

    examples, answers, chances = new.examples, [], []
    for rows in chunks(np.arange(len(examples)), max(1, OUTPUTS_AT_ONCE // objective.outputs)):
        part = examples.select(rows)
        compute = functools.partial(predictor.outputs, trainer, part)
        request = PredictionRequest(
            part, compute, first_model, len(predictor.models), exported.tokenizer
        )
        answers.append(objective.respond(request))
        chances.append(objective.probabilities(request.outputs) if probabilities else {})
    columns, details = _joined(answers), _joined(chances)
    if not exported.has_probabilities:
        columns = {k: v for k, v in columns.items() if not k.startswith(("probability", "risk"))}
        log.warning("There are no probabilities: %s", LOST_WEIGHTS)
    elif isinstance(objective, Classes):
        _explain_risk(objective, columns)
        if objective.class_weights:
            log.info("Class weights tilt `label` to rare classes; the probabilities are corrected")
    elif isinstance(objective, Survival):
        objective.explain_times()
    added: list[tuple[str, Any]] = [*new.copied.items(), *details.items()]
    if new.cautions is not None:
        added.append(("warning", new.cautions))
        if count := sum(map(bool, new.cautions)):
            log.warning("The column `warning` marks %d of %s", count, counted(len(examples), "row"))
    for name, column in added:
        columns[f"{name}_" if name in columns else name] = column
    return Predictions(columns, objective.number_format)


def _amended(config: Config, overrides: dict[str, Any]) -> Config:
    if not overrides:
        return config
    from conf.compose import amend  # Hydra is slow to import

    return amend(config, overrides)


def _name_event(objective: Objective, given: object) -> None:
    if not isinstance(objective, Classes):
        raise BadInputError("task.positive needs a model of classes")
    names = [*map(str, given)] if isinstance(given, list) else [str(given)]
    objective.event = Spellings(objective.classes).find("|".join(names))
    if objective.event is None:
        raise BadInputError(
            f"task.positive={','.join(names)} should be one of the model's classes: "
            + listed(objective.classes)
        )


def _explain_risk(objective: Classes, columns: Mapping[str, Any]) -> None:
    if "risk" in columns and objective.event is not None:
        log.info("`risk` is the probability of %r", objective.classes[objective.event])
    elif any(name.startswith("risk_of_") for name in columns):
        log.info("For one column `risk`, name the event: task.positive=LABEL")


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        name: np.concatenate([part[name] for part in parts])
        if isinstance(first, np.ndarray)
        else [value for part in parts for value in part[name]]
        for name, first in parts[0].items()
    }
