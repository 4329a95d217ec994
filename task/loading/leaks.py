"""Refuse a feature that gives the label away, as a code that was billed after the outcome does."""

from collections.abc import Iterator

import numpy as np

from conf import schema
from conf.errors import ColumnError
from task.data.examples import Corpus
from task.data.nested import labels_in
from task.data.parts import Parts
from task.data.splitting import units_of
from task.objectives.lookup import objective_kind
from task.seeds import stream

FEWEST_ROWS, MOST_ROWS, MOST_CELLS, MOST_LABELS = 40, 50_000, 2**22, 20
MOST_CHANGES = 0.05
"""Of those by chance. With two even classes, the column is then wrong in one row of 80."""
FEWEST_BY_CHANCE = 15
ROWS_A_CODE, WIDE = 5, 5
CORRELATION = 0.9999


def refuse_leaks(corpus: Corpus, task: schema.Table) -> None:
    """Look at the training rows, and at each site's as that site would."""
    train, columns = corpus.splits["train"], corpus.signature.columns
    places = [place for place, column in enumerate(columns) if not task.accepts(column.name)]
    # Any measurement would tell the label of a patient's other rows.
    rows = np.unique(units_of(train), return_index=True)[1]
    rows = stream(0, "leaks").permutation(rows)
    most = min(MOST_ROWS, max(1000, MOST_CELLS // len(columns)))
    sites = [] if train.sites is None else [rows[own] for own in Parts(train.sites[rows])]
    for own in (own[:most] for own in [rows, *sites] if len(own) >= FEWEST_ROWS and places):
        batch = train.select(own)
        cells = batch.cells()
        labels = np.column_stack([*_labels(corpus, task, batch.labels)])
        for place in places:
            column, values = columns[place], cells[:, place]
            is_number = column.categories is None
            targets = batch.labels.T if is_number and corpus.signature.targets else ()
            if _sorts(values, labels, is_number) or (
                any(_follows(values, target) for target in targets)
            ):
                title = column.title or column.name
                raise ColumnError(
                    f"column '{title}' gives the label away, so the scores would mean nothing. If "
                    f"it is not known when you predict, add \"task.ignore=['{title}']\"; if it "
                    f"is, add \"task.accept=['{title}']\""
                )


def _labels(corpus: Corpus, task: schema.Table, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a code for each row's label, and where rows have several, a flag for each label."""
    for column in labels.reshape(len(labels), -1).T:
        yield np.unique(column, return_inverse=True)[1]
    if objective_kind(task).reads_lists:
        codes, kinds = np.unique(labels, return_inverse=True)
        sets = [labels_in(corpus.signature.classes[code]) for code in codes]
        names, counts = np.unique([name for own in sets for name in own], return_counts=True)
        for name in names[np.argsort(-counts, kind="stable")[:MOST_LABELS]]:
            yield np.array([name in own for own in sets], np.int64)[kinds]


def _sorts(values: np.ndarray, labels: np.ndarray, is_number: bool) -> bool:
    """Whether the label all but never changes from one row to the next, in the column's order.

    The rows come shuffled. An empty cell is a value too, since a date of death is there or not.
    """
    order = np.argsort(values, kind="stable")
    ordered = np.nan_to_num(values[order], nan=np.inf)
    is_tied = ordered[1:] == ordered[:-1]
    is_coded = not is_number or ROWS_A_CODE * (~is_tied).sum() < len(values)
    # A strong predictor may sort a few rows by luck, but leaves no gap between their labels.
    pairs, doubt = (is_tied, 2) if is_coded else (~_gaps(values[order]), 4)
    for own in labels.T:
        changes = (np.diff(own[order]) != 0)[pairs].sum()
        by_chance = pairs.sum() * (1 - np.square(np.bincount(own) / len(own)).sum())
        counted = changes + doubt if changes else 0
        if by_chance >= FEWEST_BY_CHANCE and counted <= MOST_CHANGES * by_chance:
            return True
    return False


def _gaps(ordered: np.ndarray) -> np.ndarray:
    """Mark the steps to the empty cells, and those that are far wider than the usual ones."""
    steps = np.diff(ordered)
    is_wide = steps > WIDE * np.quantile(steps[steps > 0], 0.9)
    return is_wide | (np.diff(np.isnan(ordered)) != 0)


def _follows(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether the column is the target in other units, or on another scale."""
    is_known = ~np.isnan(values)
    pair = np.array([values[is_known], target[is_known]])
    if is_known.sum() < max(FEWEST_ROWS, len(values) / 2) or not np.ptp(pair, axis=1).all():
        return False
    ranks = [np.searchsorted(np.sort(own), own) for own in pair]
    return any(abs(np.asarray(np.corrcoef(both))[0, 1]) > CORRELATION for both in (pair, ranks))
