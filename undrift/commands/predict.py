"""`undrift predict`: label new examples with a finished model, as CSV."""

import csv
from pathlib import Path
from typing import TextIO

import numpy as np

from conf.compose import amend
from conf.errors import BadInputError
from conf.overrides import Overrides
from server_app.storage.run_folder import RunFolder
from strategies.transport.state_store import StateStore
from task.data.readers import read_new
from task.export import import_model
from task.predictor import Predictor
from task.training.trainer import Trainer
from undrift.cells import as_text


def predict(
    folder: Path, path: Path, output: TextIO, overrides: Overrides, client: int | None = None
) -> None:
    for key in overrides.keys() - {"task.decimal"}:
        raise BadInputError(f"{key} cannot change when predicting; only task.decimal can")
    exported = import_model(folder)
    config, signature = amend(exported.config, overrides), exported.signature
    predictor = (None if client is None else _own_predictor(folder, client)) or exported.predictor
    if not (predictor or exported.has_model):
        raise BadInputError(
            f"strategy={config.strategy['name']} has no global model; choose a client's with "
            "--client N, or adapt one with `undrift personalize`"
        )
    if not predictor:
        exported.warn_if_incomplete()
    examples, copied = read_new(config.task, path, signature, exported.tokenizer)
    trainer = Trainer.for_run(config.training, signature, "auto", model=exported.model)
    outputs = (predictor or Predictor([trainer.initial])).outputs(trainer, examples)

    columns = dict(trainer.objective.columns(outputs)) | copied
    rows = zip(*([*map(_cell, column)] for column in columns.values()), strict=True)
    csv.writer(output, lineterminator="\n").writerows([map(as_text, columns), *rows])


def _cell(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float | np.floating) else as_text(str(value))


def _own_predictor(path: Path, client: int) -> Predictor | None:
    """Return None for a client that predicts with the global model."""
    folder = RunFolder(path)
    roster, summary = folder.read().roster, folder.summary() or {}
    if client not in roster.clients:
        known = ", ".join(map(str, roster.clients[:10])) + ", ..." * (len(roster.clients) > 10)
        raise BadInputError(f"{path} has no client {client}; its clients are {known}")
    if client in roster.sites:
        raise BadInputError(
            f"client {client}'s predictor stays at its site; predict there, from its model folder"
        )
    if not roster.rows()[client]:
        raise BadInputError(f"client {client} had no data, so it has no predictor of its own")
    if summary.get("status") != "completed":
        raise BadInputError(f"{path} holds no finished run; resume it first")
    store = StateStore.of(path, client)
    predictor = store.predictor(max(1, summary["rounds"]))
    if predictor is None and summary.get("has_own_models"):
        raise BadInputError(f"client {client}'s predictor is missing from {store.folder}")
    return predictor
