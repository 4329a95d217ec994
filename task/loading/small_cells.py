"""Rows from whose sums no small cell can be read.

A weight's update is a sum over the rows that have its feature, so it cannot be withheld as a count
can. Instead, a site takes its statistics and its steps on rows in which the small cells are merged
into large ones. Scores and exact fits use the true rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from task.data import features
from task.data.examples import Examples
from task.data.people import count_people, is_small, people_apart, people_by
from task.data.signature import Column, key


class Edit(NamedTuple):
    column: int
    rows: np.ndarray
    value: float


def agreed_columns(
    raw: Examples, own: Sequence[Column], agreed: Sequence[Column]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the place and the cells of each `agreed` column that the rows have."""
    places = {key(column.name): place for place, column in enumerate(agreed)}
    for column, cells in zip(own, raw.columns() if own else (), strict=True):
        if (place := places.get(key(column.name))) is not None:
            yield place, features.aligned(cells[:, None], [column], [agreed[place]])[:, 0]


def find_edits(
    raw: Examples, own: Sequence[Column], agreed: Sequence[Column], min_rows: int
) -> list[Edit]:
    edits = []
    for place, cells in agreed_columns(raw, own, agreed) if min_rows > 1 else ():
        merge = _merged_numbers if agreed[place].categories is None else _merged_categories
        edits += [
            Edit(place, np.flatnonzero(where), value)
            for where, value in merge(cells, raw.people, min_rows)
            if where.any()
        ]
    return edits


def _merged_categories(
    cells: np.ndarray, persons: np.ndarray | None, min_rows: int
) -> Iterator[tuple[np.ndarray, float]]:
    """A small category joins the commonest. Being missing is a category too."""
    codes = np.nan_to_num(cells, nan=-1).astype(np.int64) + 1
    people = people_by(persons, codes, codes.max() + 1)
    commonest = int(people.argmax()) if people.max() >= min_rows else 0
    yield is_small(people, min_rows)[codes] & (codes != commonest), (commonest or np.nan) - 1


def _merged_numbers(
    cells: np.ndarray, persons: np.ndarray | None, min_rows: int
) -> Iterator[tuple[np.ndarray, float]]:
    is_known = ~np.isnan(cells)
    if count_people(persons, is_known) < min_rows:
        yield is_known, np.nan
        return
    known = cells[is_known]
    if is_small(people_apart(None if persons is None else persons[is_known], known), min_rows):
        known = np.sort(known)[len(known) // 2, None]
        yield is_known & (cells != known[0]), known[0]
    if is_small(count_people(persons, ~is_known), min_rows):
        yield ~is_known, known.mean()


def edited_blocks(
    raw: Examples, own: Sequence[Column], agreed: Sequence[Column], edits: Sequence[Edit]
) -> Iterator[np.ndarray]:
    """Yield the cells in the `agreed` layout."""
    start = 0
    for block in raw.blocks() if own else [np.zeros((len(raw), 0))]:
        cells = features.aligned(block, own, agreed) if own else block
        cells = np.array(cells) if edits else cells
        for column, rows, value in edits:
            cells[rows[(rows >= start) & (rows < start + len(cells))] - start, column] = value
        start += len(cells)
        yield cells


def rare_outcomes(
    labels: np.ndarray, persons: np.ndarray | None, min_rows: int, are_classes: bool
) -> np.ndarray:
    """Flag the rows of a class, label or event that too few people have."""
    if are_classes:
        return is_small(people_by(persons, labels, labels.max() + 1), min_rows)[labels]
    is_rare = np.zeros(len(labels), bool)
    for values in labels.reshape(len(labels), -1).T:
        if is_small(people_apart(persons, values), min_rows):
            is_rare |= values != np.sort(values)[len(values) // 2]
    return is_rare


def can_average(examples: Examples) -> bool:
    inputs = examples.inputs
    return isinstance(inputs, np.ndarray) and inputs.ndim == 2 and inputs.dtype.kind == "f"


def with_usual_numbers(examples: Examples, min_rows: int) -> Examples:
    """A number to predict that few people differ in counts as its usual value, like a feature."""
    labels = np.array(examples.labels)
    for values in labels.reshape(len(labels), -1).T:
        if is_small(people_apart(examples.people, values), min_rows):
            values[:] = np.sort(values)[len(values) // 2]
    return replace(examples, labels=labels)


def has_fixed_embeddings(model: nn.Module, vocabulary: int) -> bool:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding))
    return any(m.num_embeddings >= vocabulary and not m.weight.requires_grad for m in tables)


def without_rare_tokens(examples: Examples, min_rows: int) -> Examples:
    """A token's embedding moves only with the texts that have it, and towards their labels."""
    texts = examples.take()
    rows = np.arange(len(texts)).repeat(texts.lengths())
    # A repeat of a stored text is the same person's.
    persons = examples.rows if examples.people is None else examples.people
    people = people_by(
        rows if persons is None else persons[rows], texts.inputs, int(texts.inputs.max()) + 1
    )
    if (is_kept := people[texts.inputs] >= min_rows).all():
        return examples
    lengths = np.bincount(rows[is_kept], minlength=len(texts))
    # A text needs one token to average.
    tokens = np.insert(texts.inputs[is_kept], lengths.cumsum()[lengths == 0], 0)
    offsets = np.append(0, lengths.clip(1).cumsum())
    return replace(examples, inputs=tokens, offsets=offsets, rows=None)


def without_rare_outcomes(
    examples: Examples, is_rare: np.ndarray, min_rows: int, has_durations: bool = False
) -> Examples:
    """The update for a class is a sum of its rows' features, so these must be of enough people.

    A table's rows get the mean features of a group that is large enough, which keeps the rate of
    a rare event and every column's sum. Texts and images give way to repeats of the other rows.
    """
    if not is_rare.any():
        return examples
    if not can_average(examples):
        order = np.arange(len(examples))
        order[is_rare] = np.resize(order[~is_rare], is_rare.sum()) if not is_rare.all() else 0
        return examples.select(order)
    persons = np.arange(len(examples)) if examples.people is None else examples.people
    others = np.setdiff1d(persons, rare := np.unique(persons[is_rare]))
    group = is_rare | np.isin(persons, others[: max(0, min_rows - len(rare))])
    inputs = np.array(examples.take().inputs)
    inputs[group] = inputs[group].mean(0, np.float64)
    labels = np.array(examples.labels)
    if has_durations:
        labels[group, 1] = labels[group, 1].mean()
    return replace(examples, inputs=inputs, labels=labels, rows=None)
