"""A run's training, validation and test sets, as the seed fixes them."""

import hashlib
import hmac
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data import features, public, splitting
from task.data.examples import Corpus, Examples
from task.data.parts import Parts
from task.data.signature import Signature
from task.data.spellings import spelt_as
from task.data.windows import require_windows, windows_of
from task.files import Arrays
from task.loading import own_rows, suppression
from task.loading.cache import load_corpus
from task.objectives.lookup import objective_for, objective_kind
from task.seeds import stream

Splits = dict[str, Examples]
_SIDES = ("train", "val", "test")
Loaded = TypeVar("Loaded")
_remembered: ContextVar[dict[tuple[str, str | None], Any] | None] = ContextVar("data", default=None)


@dataclass(frozen=True)
class Data:
    train: Examples
    held_out: dict[str, Examples]
    """`val`, `test`, and for some tasks `unseen`."""
    signature: Signature
    tokenizer: str | None
    fingerprint: str
    source: str
    """A digest of the data before the seed divides them."""
    raw: Corpus
    """Each split as its source gave it, for statistics of its columns."""
    has_fixed_test: bool = False
    """Whether a file or `task.time` decides the test rows, so that there are no folds."""

    @property
    def validation(self) -> Examples:
        return self.held_out["val"]

    @property
    def test(self) -> Examples:
        return self.held_out["test"]

    def without_lone_names(self, task: schema.Task) -> Signature:
        splits = [self.train, *self.held_out.values()]
        return suppression.without_lone_names(self.signature, self.raw, splits, task)

    def sums(self, agreed: Signature, centres: np.ndarray) -> Arrays:
        """Of the training rows, for each of the `agreed` features and targets."""
        raw, own = self.raw.splits["train"], self.raw.signature.columns
        cells = [features.aligned(raw.take().inputs, own, agreed.columns)] if own else []
        cells.append(raw.labels if agreed.targets else np.zeros((len(raw), 0)))
        moments = features.moments(table := np.hstack(cells), centres)
        for place, column in enumerate(agreed.columns):
            if column.categories is not None:  # whose codes mean nothing as numbers
                moments[1:, place] = 0
        counts = features.category_counts(table, [*agreed.columns, *agreed.targets])
        return {"moments": moments, "categories": counts, "rows": np.array([len(raw)], float)}


@contextmanager
def loading_once(memory: dict[Any, Any] | None = None) -> Iterator[None]:
    """Within this block, whoever in this process asks for the same data again gets those.

    Blocks that are given the same `memory` count as one.
    """
    outer = _remembered.get() if memory is None else memory
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


def load_data(settings: schema.DataSettings, agreed: Signature | None = None) -> Data:
    """Load the task, with the labels and scaling `agreed` with other sites, or else its own."""
    task = settings.task
    if isinstance(task, schema.OwnFiles) and task.path is None:
        raise BadInputError("task.path needs a value, or task.sites for a file from each site")
    read = replace(settings, holdout=True, part=None)
    read = read if isinstance(task, schema.Regression) else replace(read, seed=0, fold=0)
    corpus = _once(("corpus", task.path), read, lambda: load_corpus(settings))
    slot = f"part {settings.part.client}" if settings.part else "data"
    own = _once((slot, task.path), settings, lambda: _divided(corpus, settings, None))
    return own if agreed in (None, own.signature) else _divided(corpus, settings, agreed)


def _once(slot: tuple[str, str | None], key: object, load: Callable[[], Loaded]) -> Loaded:
    """A slot holds only its last value, so a multirun does not hold every job's data."""
    if (remembered := _remembered.get()) is None:
        return load()
    if slot not in remembered or remembered[slot][0] != key:
        remembered[slot] = key, load()
    return remembered[slot][1]


def _divided(corpus: Corpus, settings: schema.DataSettings, agreed: Signature | None) -> Data:
    task, total = settings.task, len(corpus.splits["train"])
    as_read = _own_splits(corpus, settings)
    splits = dict(as_read)
    train = splits.pop("train")
    if not len(train):
        raise BadInputError(
            f"none of the {total} rows is left for training; add data or lower task.validation"
        )
    source = corpus.digest
    if settings.part:
        source = hashlib.sha256(f"{source}{settings.part}".encode()).hexdigest()
    if settings.secret:
        source = hmac.digest(settings.secret, source.encode(), "sha256").hex()
    digest = hashlib.sha256(source.encode())
    for examples in (train, splits["val"]):
        digest.update(np.asarray(examples.rows).tobytes())

    signature = agreed or _summarised(corpus.signature, train, settings)
    # A clipped duration would be an event that came too soon.
    is_timed = getattr(task, "duration", None)
    learnt = train if is_timed else public.with_clipped_labels(train, signature.targets)
    splits = {"train": learnt, **dict(sorted(splits.items()))}
    own = corpus.signature
    if agreed and settings.is_discreet and isinstance(task, schema.UsersData):
        own, splits = suppression.with_known_labels(own, splits, agreed, task)
    ready = {name: conform(rows, own, signature, task) for name, rows in splits.items()}
    notes = corpus.notes
    if isinstance(task, schema.Series):
        require_windows(ready, splits, task, settings.is_site)
        notes = notes + [
            f"The {len(splits[name]):,} {name} rows hold no whole window, so they are not scored"
            for name in ready
            if len(splits[name]) and not len(ready[name])
        ]
    ready = with_strata(ready, task, signature)
    return Data(
        ready.pop("train"),
        ready,
        signature,
        corpus.tokenizer,
        digest.hexdigest(),
        source,
        replace(corpus, splits=as_read, notes=notes),
        "test" in corpus.splits or train.times is not None,
    )


def with_strata(splits: Splits, task: schema.Task, signature: Signature) -> Splits:
    strata, labels = objective_for(task, signature).strata, splits["train"].labels
    return {name: replace(e, strata=strata(e.labels, labels)) for name, e in splits.items()}


def conform(examples: Examples, own: Signature, agreed: Signature, task: schema.Task) -> Examples:
    """Turn examples as their source gave them into what the model reads and predicts."""
    if agreed.columns:
        standardize = getattr(task, "standardize", False)
        inputs = features.concatenated(
            features.encode(cells, own.columns, agreed.columns, standardize, len(examples))
            for cells in examples.blocks()
        )
        examples = replace(examples, inputs=inputs, rows=None)
    objective = objective_for(task, agreed)
    if not objective.reads_text:
        examples = replace(examples, labels=objective.encode(examples.labels))
        return windows_of(examples, task) if isinstance(task, schema.Series) else examples
    names = np.array(spelt_as(own.classes, agreed.classes), object)
    return replace(examples, labels=objective.encode(names)[examples.labels])


def _summarised(signature: Signature, train: Examples, settings: schema.DataSettings) -> Signature:
    """Take scaling and categories from the schema, or else from the training rows alone."""
    if schema.schema_of(task := settings.task):
        return public.with_schema(signature, settings)
    changes: dict[str, object] = {"classes": objective_kind(task).names(signature.classes)}
    if signature.columns:
        signature = signature.with_columns(features.summarise(train.columns(), signature.columns))
    if signature.targets:
        changes["targets"] = features.summarise(train.labels.T, signature.targets)
    return signature.model_copy(update=changes)


def _own_splits(corpus: Corpus, settings: schema.DataSettings) -> Splits:
    if not (part := settings.part):
        return _held_out(corpus, settings)
    shared = replace(settings, part=None)

    def deal() -> tuple[Splits, dict[str, Parts]]:
        if parts := own_rows.by_site(splits := _held_out(corpus, shared), part):
            return splits, parts
        data = load_data(held := replace(shared, holdout=True))
        splits = _held_out(corpus, held)
        return splits, own_rows.as_dealt(splits, {"train": data.train, **data.held_out}, part)

    dealt = _once(("parts", settings.task.path), (shared, replace(part, client=0)), deal)
    own = own_rows.rows_of(*dealt, part.client)
    return own if settings.holdout else own_rows.all_for_training(own)


def _held_out(corpus: Corpus, settings: schema.DataSettings) -> Splits:
    task, splits, fold = settings.task, dict(corpus.splits), settings.fold
    if not settings.holdout:
        return own_rows.all_for_training({s: _with_copies_grouped(e) for s, e in splits.items()})
    is_even = settings.stratify and isinstance(task, schema.OwnFiles | schema.CustomTask)
    has_classes = objective_kind(task).reads_text and not settings.secret

    if fold and ("test" in splits or splits["train"].times is not None):
        raise BadInputError(f"fold={fold} cannot move test rows that a file or task.time decides")
    # Here copies only follow the first of them: under a secret, since one row that became a copy
    # must not move all the others, and by time, since late copies would pull old rows with them.
    times = (rows := splits["train"]).times
    if are_following := rows.copies is not None and (bool(settings.secret) or times is not None):
        rows = replace(rows, copies=None)
    sides = np.zeros(len(rows), np.int8)
    if "test" not in splits:
        random = stream(settings.seed, "test")
        sides[
            splitting.held_for_test(rows, has_classes, random, fold)
            if is_even
            else splitting.held_at_random(rows, 1 / splitting.FOLDS, random, fold)
        ] = _SIDES.index("test")
    rest, random = np.flatnonzero(sides == 0), stream(settings.seed, "validation")
    rows = rows.select(rest)
    is_held = (
        splitting.held_for_validation(rows, task.validation, has_classes, random)
        if is_even
        else splitting.held_at_random(rows, task.validation, random)
    )
    sides[rest[is_held]] = _SIDES.index("val")

    splits = {split: _with_copies_grouped(examples) for split, examples in splits.items()}
    whole = splits.pop("train")
    if are_following:
        sides = sides[splitting.first_of_units(whole)]
    return {
        name: whole.select(np.flatnonzero(sides == n)) for n, name in enumerate(_SIDES)
    } | splits


def _with_copies_grouped(examples: Examples) -> Examples:
    return replace(examples, groups=splitting.linked(examples.groups, examples.copies), copies=None)
