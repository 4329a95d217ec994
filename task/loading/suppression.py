"""Keep out of a run the names of labels and categories that too few people share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data import public
from task.data.examples import Corpus
from task.data.people import count_people, is_small, people_by
from task.data.signature import OTHER, Column, Signature, key
from task.data.spellings import spelt_as
from task.objectives.lookup import objective_kind


def without_moments(signature: Signature) -> Signature:
    def blank(columns: Sequence[Column]) -> list[Column]:
        return [column.without_moments() for column in columns]

    changes = {"columns": blank(signature.columns), "targets": blank(signature.targets)}
    return signature.model_copy(update=changes)


def without_rare_names(
    signature: Signature, raw: Corpus, settings: schema.DataSettings
) -> Signature:
    """`raw` are the rows as they were read. Rare names become `OTHER`, except under noise, where
    the server could not learn whether any row has it."""
    task, folds = settings.task, not settings.is_discreet
    least = max(settings.min_rows, 2) if settings.is_discreet else settings.min_rows
    if least == 1 or schema.schema_of(task):
        return signature
    if signature.columns:
        train, columns = raw.splits["train"], []
        each = zip(signature.columns, raw.signature.columns, train.columns(), strict=True)
        for column, read, cells in each:
            if read.categories is None:
                columns.append(column)
                continue
            people = people_by(train.people, cells, len(read.categories))
            names = [name for name, n in zip(read.categories, people, strict=True) if n >= least]
            shared = column.model_copy(update={"categories": names})
            shared = shared.folded() if folds and is_small(people, least).any() else shared
            columns.append(shared.without_moments(column.count))
        signature = signature.with_columns(columns)
    if not (signature.classes and isinstance(task, schema.UsersData)):
        return signature
    if task.positive or len(task.labels) > 1:
        return signature  # whose labels come from the settings
    holders = _people_by_label(raw, task)
    classes = [name for name in signature.classes if holders.get(name, 0) >= least]
    if folds and task.target == "class" and len(classes) < len(signature.classes):
        classes += [] if OTHER in map(key, classes) else [OTHER]
    return signature.model_copy(update={"classes": classes})


def _people_by_label(raw: Corpus, task: schema.Task) -> dict[str, int]:
    splits, cells, kind = raw.splits.values(), raw.signature.classes, objective_kind(task)
    codes = np.concatenate([split.labels for split in splits])
    known = [split.people for split in splits if split.people is not None]
    persons = np.concatenate(known) if known else None
    if kind.names(cells) == cells:
        return dict(zip(cells, people_by(persons, codes, len(cells)).tolist(), strict=True))
    holders = defaultdict(list)
    for code, cell in enumerate(cells):
        for name in kind.names([cell]):
            holders[name].append(code)
    return {name: count_people(persons, np.isin(codes, own)) for name, own in holders.items()}


def has_other(signature: Signature) -> bool:
    return OTHER in signature.classes or any(column.is_folded for column in signature.columns)


def without_empty_other(signature: Signature, folded: np.ndarray) -> Signature:
    """Drop `OTHER` where another site has named all that one could not.

    `folded` is the sum of the sites' `folded_rows`.
    """
    columns = [
        column.unfolded() if column.is_folded and not count else column
        for column, count in zip(signature.columns, folded[:-1], strict=True)
    ]
    classes = [name for name in signature.classes if name != OTHER or folded[-1]]
    signature = signature.model_copy(update={"classes": classes})
    return signature.with_columns(columns) if columns else signature


def with_agreed_labels(raw: Corpus, agreed: Signature, task: schema.Task) -> Corpus:
    """Fold the labels that are not `agreed` into `OTHER`. Without that, leave their rows out."""
    kind, own = objective_kind(task), raw.signature
    if kind.reads_lists:
        cells = public.listed_sets(own.classes, agreed.classes)[0]
        return replace(raw, signature=own.model_copy(update={"classes": cells}))
    names, known = spelt_as(own.classes, agreed.classes), set(agreed.classes)
    if (is_known := np.array([{*kind.names([name])} <= known for name in names], bool)).all():
        return raw
    if other := next((name for name in agreed.classes if key(name) == OTHER), None):
        classes = [name if is_in else other for name, is_in in zip(names, is_known, strict=True)]
        return replace(raw, signature=own.model_copy(update={"classes": classes}))
    kept, codes = {}, is_known.cumsum() - 1
    for split, examples in raw.splits.items():
        rows = examples.select(np.flatnonzero(is_known[examples.labels]))
        kept[split] = replace(rows, labels=codes[rows.labels])
    if not len(kept["train"]):
        raise BadInputError(
            "too few rows have the same label, so none may be named; list them in task.schema"
        )
    classes = [name for name, is_in in zip(own.classes, is_known, strict=True) if is_in]
    return replace(raw, splits=kept, signature=own.model_copy(update={"classes": classes}))
