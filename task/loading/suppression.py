"""What a run under client-level noise keeps out of its model, when it has no schema.

This is no guarantee. It leaves out the figures that the model does not need, and the names that
point at one row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data import public
from task.data.examples import Corpus, Examples
from task.data.signature import Column, Signature
from task.data.spellings import spelt_as
from task.objectives.lookup import objective_for, objective_kind


def without_figures(signature: Signature) -> Signature:
    def blank(columns: Sequence[Column]) -> list[Column]:
        return [column.without_figures() for column in columns]

    changes = {"columns": blank(signature.columns), "targets": blank(signature.targets)}
    return signature.model_copy(update=changes)


def without_lone_names(
    signature: Signature, raw: Corpus, splits: Sequence[Examples], task: schema.Task
) -> Signature:
    """`raw` are the training rows as they were read, and `splits` all rows as they are encoded."""
    if signature.columns:
        cells = raw.splits["train"].take().inputs.T
        both = zip(signature.columns, raw.signature.columns, cells, strict=True)
        signature = signature.with_columns([_shared(*each) for each in both])
    if not isinstance(task, schema.UsersData) or task.positive or len(task.labels) > 1:
        return signature  # whose labels come from the settings, or from code
    rows = np.sum([objective_for(task, signature).support(s.labels) for s in splits], 0)
    if len(rows) != len(signature.classes):
        return signature
    classes = [name for name, count in zip(signature.classes, rows, strict=True) if count > 1]
    return signature.model_copy(update={"classes": classes})


def _shared(column: Column, read: Column, cells: np.ndarray) -> Column:
    if read.categories is None:
        return column
    codes, rows = np.unique(cells[~np.isnan(cells)], return_counts=True)
    categories = [read.categories[int(code)] for code in codes[rows > 1]]
    return column.model_copy(update={"categories": categories}).without_figures(column.count)


def with_known_labels(
    own: Signature, splits: Mapping[str, Examples], agreed: Signature, task: schema.Task
) -> tuple[Signature, dict[str, Examples]]:
    """Leave out the labels that are not `agreed`, and a row that has no other."""
    kind = objective_kind(task)
    if kind.reads_lists:
        cells = public.listed_sets(own.classes, agreed.classes)[0]
        return own.model_copy(update={"classes": cells}), dict(splits)
    names, known = spelt_as(own.classes, agreed.classes), set(agreed.classes)
    if (is_known := np.array([{*kind.names([name])} <= known for name in names], bool)).all():
        return own, dict(splits)
    kept, codes = {}, is_known.cumsum() - 1
    for split, examples in splits.items():
        rows = examples.select(np.flatnonzero(is_known[examples.labels]))
        kept[split] = replace(rows, labels=codes[rows.labels])
    if not len(kept["train"]):
        raise BadInputError(
            "no two rows have the same label, so none may be named; list them in task.schema"
        )
    classes = [name for name, is_in in zip(own.classes, is_known, strict=True) if is_in]
    return own.model_copy(update={"classes": classes}), kept
