"""`task.schema`: a signature that owes nothing to the rows, and rows that are fitted to it."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.nested import as_cell, labels_in
from task.data.signature import Column, Notation, Signature, key
from task.data.spellings import Spellings


def with_schema(signature: Signature, settings: schema.DataSettings) -> Signature:
    """Return `signature` with the labels, columns and scaling of the run's schema, if any."""
    task = settings.task
    if not (isinstance(task, schema.UsersData) and task.public):
        return signature
    changes: dict[str, object] = {}
    if signature.targets:
        changes = {"targets": _targets(task)}
    elif task.labels:
        changes = {"classes": event_names(task.positive) if task.positive else label_names(task)}
    signature = signature.model_copy(update=changes)
    if isinstance(task, schema.Table):
        return signature.with_columns(columns_of(task, settings.site_column))
    return signature


def event_names(positive: Sequence[str]) -> list[str]:
    return [f"not {'|'.join(positive)}", "|".join(positive)]


def columns_of(task: schema.Table, site_column: str | None) -> list[Column]:
    """Return the schema's columns, but for those that the settings give another role."""
    assert task.public
    roles = [*task.labels, *task.ignore, task.id, task.group, task.time, site_column]
    taken = {key(title) for title in roles if title}
    flagged = {*map(key, [] if isinstance(task.indicators, bool) else task.indicators)}
    columns = [
        _column(title, facts, task.indicators is True or key(title) in flagged)
        for title, facts in task.public.columns.items()
        if key(title) not in taken and task.uses(title)
    ]
    for title in task.use or ():
        if key(title) not in map(key, task.public.columns):
            raise BadInputError(f"task.use has '{title}', which task.schema does not list")
    if not columns:
        raise BadInputError("task.schema lists no feature under `columns`")
    return columns


def _column(title: str, facts: schema.Facts, has_indicator: bool = False) -> Column:
    if facts.categories:
        names = [name.lower() for name in _tidied(facts.categories)]
        return Column(
            name=key(title), title=title, categories=names, shares=[], has_indicator=has_indicator
        ).with_case(_tidied(facts.categories))
    assert facts.min is not None
    assert facts.max is not None
    mean, sd = facts.scaling
    return Column(
        name=key(title),
        title=title,
        mean=mean,
        sd=sd,
        bounds=[facts.min, facts.max],
        notation=Notation(unit=facts.unit.lower()) if facts.unit else None,
        has_indicator=has_indicator,
    )


def _targets(task: schema.UsersData) -> list[Column]:
    """Of several, each has its own entry under `columns`. An event needs none."""
    if len(task.labels) == 1:
        return [_target(task)]
    assert task.public
    given = {key(title): facts for title, facts in task.public.columns.items()}
    if task.duration:
        event = given.get(key(task.labels[0]))
        if not (event and (event.min, event.max) == (0, 1)):
            given[key(task.labels[0])] = schema.Facts(min=0, max=1)
    for title in task.labels:
        if key(title) not in given or given[key(title)].categories:
            raise BadInputError(
                f"task.schema needs the range of '{title}' under columns, as in "
                f"{title}: {{min: 0, max: 100}}"
            )
    return [_column(title, given[key(title)]) for title in task.labels]


def _target(task: schema.UsersData) -> Column:
    if not (facts := task.label_facts) or facts.categories:
        raise BadInputError(
            f"task.schema needs the range of '{task.labels[0]}', as in labels: {{min: 0, max: 100}}"
        )
    return _column(task.labels[0], facts)


def label_names(task: schema.UsersData) -> list[str]:
    if not (facts := task.label_facts) and len(task.labels) > 1:
        return task.labels
    if not (facts and facts.categories):
        raise BadInputError(
            f"task.schema needs the values of '{task.labels[0]}', as in labels: [ill, well]"
            + ("; to predict a number, set task.target=number" if facts else "")
        )
    return _tidied(facts.categories)


def _tidied(names: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", name).strip() for name in names]


def listed_labels(found: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return the place of each label among the schema's `names`, or -1."""
    places = map(Spellings(names).find, found)
    return np.array([-1 if place is None else place for place in places], np.int64)


def listed_sets(cells: Sequence[str], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return each set of labels with the schema's `names` alone, and the labels left out."""
    found = sorted({name for cell in cells for name in labels_in(cell)})
    places = dict(zip(found, listed_labels(found, names).tolist(), strict=True))
    kept = [[names[places[n]] for n in labels_in(cell) if places[n] >= 0] for cell in cells]
    return [*map(as_cell, kept)], [name for name in found if places[name] < 0]


def with_clipped_labels(examples: Examples, targets: Sequence[Column]) -> Examples:
    """For training rows. Held-out rows keep their labels, so that the scores are true."""
    if not (targets and targets[0].bounds):
        return examples
    low, high = np.array([target.bounds for target in targets]).T
    return replace(examples, labels=examples.labels.clip(low, high))
