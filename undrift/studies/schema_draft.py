"""`undrift schema`: draft a `task.schema` from data that are not sensitive."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np
import yaml

from conf import schema
from conf.errors import BadInputError
from task.data.overview import show_notes
from task.data.signature import Column
from task.loading.cache import load_corpus
from task.objectives.lookup import objective_kind

_HEAD = """\
# A draft for task.schema. Every figure and name below comes from the file that was read, and every
# site and every user of the model will see it. Widen the ranges, and add what that file lacks.
"""


def draft(config: schema.Config) -> str:
    task = config.task
    if not isinstance(task, schema.UsersData):
        raise BadInputError("a schema is for task=table, task=text or task=image")
    if task.public or not task.path:
        raise BadInputError(
            "give task.path, a file that is not sensitive, and neither task.sites nor task.schema"
        )
    corpus = load_corpus(config.data)
    show_notes(corpus.notes)
    signature, splits, described = corpus.signature, corpus.splits.values(), dict[str, Any]()
    if signature.columns:
        cells = np.concatenate([split.inputs for split in splits])
        described["columns"] = {
            column.title or column.name: _facts(column, values)
            for column, values in zip(signature.columns, cells.T, strict=True)
        }
    if signature.targets:
        labels = np.concatenate([split.labels for split in splits])
        facts = {
            c.title: _facts(c, own) for c, own in zip(signature.targets, labels.T, strict=True)
        }
        if len(facts) == 1:
            [described["labels"]] = facts.values()
        else:
            described["columns"] = described.get("columns", {}) | facts
    elif not task.positive:  # which names both classes itself
        described["labels"] = objective_kind(task).names(signature.classes)
    return _HEAD + yaml.safe_dump(
        described, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )


def _facts(column: Column, cells: np.ndarray) -> dict[str, Any]:
    known = cells[~np.isnan(cells)]
    if not len(known):
        title = column.title or column.name
        raise BadInputError(
            f"column '{title}' is empty; fill it, or add \"task.ignore=['{title}']\""
        )
    if column.categories is not None:
        return {"categories": column.categories}
    low, high = float(known.min()), float(known.max())
    if low == high:
        return {"min": _rounded(low, 1, ROUND_FLOOR), "max": _rounded(low + 1, 1, ROUND_CEILING)}
    step = 10.0 ** (math.floor(math.log10(high - low)) - 1)
    fine = min(step, 10.0 ** (math.floor(math.log10(known.std())) - 2))
    facts: dict[str, Any] = {
        "min": _rounded(low, step, ROUND_FLOOR),
        "max": _rounded(high, step, ROUND_CEILING),
        "mean": _rounded(known.mean(), fine),
        "sd": _rounded(known.std(), fine),
    }
    return facts | ({"unit": unit} if (unit := column.notation and column.notation.unit) else {})


def _rounded(value: float, step: float, way: str | None = None) -> float:
    exact = Decimal(repr(float(value))).quantize(Decimal(f"{step:.0e}"), way, Context(prec=99))
    return int(exact) if exact == int(exact) else float(exact)
