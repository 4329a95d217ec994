"""How many of a site's rows are behind each name and figure that a run would learn."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from conf.schema import Task
from task.loading.data import Data
from task.objectives.lookup import objective_for

_SPLITS = {"val": "its validation scores; see task.validation", "test": "its test scores"}


@dataclass(frozen=True)
class CellCounts:
    """It is empty for a node with no data of its own."""

    features: list[str] = field(default_factory=list)
    training_rows: int = 0
    fewest: dict[str, int] = field(default_factory=dict)
    """By what the rows are behind, in words that quote no cell."""
    has_repeated_ids: bool = False

    @classmethod
    def of(cls, data: Data, task: Task) -> Self:
        fewest = {"its training data": len(data.train)}
        fewest |= {what: len(data.held_out[split]) for split, what in _SPLITS.items()}
        count = objective_for(task, data.signature).support
        trained, *held = (count(rows.labels) for rows in (data.train, data.validation, data.test))
        if data.signature.classes:
            # The name of a label that only held-out rows have would leave too.
            fewest["one of its labels"] = _least(np.where(trained, trained, sum(held) > 0))
        columns = data.raw.signature.columns
        cells: Iterable[np.ndarray] = data.raw.splits["train"].take().inputs.T if columns else []
        for column, values in zip(columns, cells, strict=True):
            known = values[~np.isnan(values)]
            if column.categories is None:
                fewest[f"the mean of column '{column.name}'"] = len(known)
            else:
                counts = np.unique(known, return_counts=True)[1]
                fewest[f"a category of column '{column.name}'"] = _least(counts)
        names = [column.name for column in columns]
        return cls(names, len(data.train), fewest, data.raw.has_repeated_ids)


def _least(counts: np.ndarray) -> int:
    return int(min(counts[counts > 0], default=0))
