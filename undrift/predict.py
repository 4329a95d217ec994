"""`undrift predict`: label new examples with a finished model, as CSV."""

import csv
import re
from pathlib import Path
from typing import TextIO

import torch

from conf.compose import amend
from conf.errors import BadInputError
from conf.overrides import Overrides
from task.export import import_model
from task.scoring import NumberPrediction
from task.sources import read_new
from task.sources.locations import checked
from task.trainer import Trainer

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r]")


def predict(folder: Path, path: Path, output: TextIO, overrides: Overrides) -> None:
    for key in overrides.keys() - {"task.decimal"}:
        raise BadInputError(f"{key} cannot change when predicting; only task.decimal can")
    exported = import_model(folder)
    config, signature = amend(exported.config, overrides), exported.signature
    try:
        examples, files = read_new(config.task, checked(path), signature, exported.tokenizer)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    trainer = Trainer.for_run(config, signature, "auto", model=exported.model)
    outputs = trainer.predict(trainer.layout.read(), examples)

    if isinstance(trainer.scoring, NumberPrediction):
        header = [f"prediction_{target.name}" for target in signature.targets]
        header = header if len(header) > 1 else ["prediction"]
        numbers = outputs * trainer.scoring.scale + trainer.scoring.shift
        rows = [[f"{number:.8g}" for number in row] for row in numbers]
    else:
        header, chances = ["label", "probability"], torch.from_numpy(outputs).softmax(1).amax(1)
        labels = (as_text(signature.classes[best]) for best in outputs.argmax(1))
        rows = [
            [label, f"{chance:.6f}"] for label, chance in zip(labels, chances.tolist(), strict=True)
        ]
    if files:
        header.append("file")
        rows = [[*row, as_text(file)] for row, file in zip(rows, files, strict=True)]
    csv.writer(output, lineterminator="\n").writerows([header, *rows])


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
