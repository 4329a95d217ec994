"""A run's training, validation and test sets, as the seed fixes them."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data import features
from task.data.cache import load_corpus
from task.data.examples import Corpus, Examples
from task.data.signature import Signature
from task.objectives.lookup import objective_for, objective_kind
from task.seeds import stream

TEST_SHARE = 0.2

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
    """The training rows as their source gave them, for statistics of its columns."""

    @property
    def validation(self) -> Examples:
        return self.held_out["val"]

    @property
    def test(self) -> Examples:
        return self.held_out["test"]


@contextmanager
def loading_once() -> Iterator[None]:
    """Within this block, whoever in this process asks for the same data again gets those."""
    outer = _remembered.get()
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


def load_data(settings: schema.DataSettings, agreed: Signature | None = None) -> Data:
    """Load the task, with the labels and scaling `agreed` with other sites, or else its own."""
    task = settings.task
    read = settings if isinstance(task, schema.Regression) else replace(settings, seed=0)
    corpus = _once(("corpus", task.path), read, lambda: load_corpus(settings))
    own = _once(("data", task.path), settings, lambda: _divided(corpus, settings, None))
    return own if agreed in (None, own.signature) else _divided(corpus, settings, agreed)


def _once(slot: tuple[str, str | None], key: object, load: Callable[[], Loaded]) -> Loaded:
    """A slot holds only its last value, so a multirun does not hold every job's data."""
    if (remembered := _remembered.get()) is None:
        return load()
    if slot not in remembered or remembered[slot][0] != key:
        remembered[slot] = key, load()
    return remembered[slot][1]


def _divided(corpus: Corpus, settings: schema.DataSettings, agreed: Signature | None) -> Data:
    task, splits = settings.task, dict(corpus.splits)
    total = len(splits["train"])
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out(
            splits["train"], TEST_SHARE, settings.seed, "test"
        )
    train, splits["val"] = _hold_out(
        splits.pop("train"), task.validation, settings.seed, "validation"
    )
    if not len(train):
        raise BadInputError(
            f"none of the {total} rows is left for training; add data or lower task.validation"
        )
    digest = hashlib.sha256(corpus.digest.encode())
    for examples in (train, splits["val"]):
        digest.update(np.asarray(examples.rows).tobytes())

    signature = agreed or _summarised(corpus.signature, train, task)
    ready = {
        name: conform(examples, corpus.signature, signature, task)
        for name, examples in {"train": train, **dict(sorted(splits.items()))}.items()
    }
    strata, labels = objective_for(task, signature).strata, ready["train"].labels
    ready = {name: replace(e, strata=strata(e.labels, labels)) for name, e in ready.items()}
    return Data(
        ready.pop("train"),
        ready,
        signature,
        corpus.tokenizer,
        digest.hexdigest(),
        corpus.digest,
        replace(corpus, splits={"train": train}),
    )


def conform(examples: Examples, own: Signature, agreed: Signature, task: schema.Task) -> Examples:
    """Turn examples as their source gave them into what the model reads and predicts."""
    if agreed.columns:
        cells, standardize = examples.take().inputs, getattr(task, "standardize", False)
        inputs = features.encode(cells, own.columns, agreed.columns, standardize)
        examples = replace(examples, inputs=inputs, rows=None)
    objective = objective_for(task, agreed)
    if not objective.reads_text:
        return replace(examples, labels=objective.encode(examples.labels))
    return replace(
        examples, labels=objective.encode(np.array(own.classes, object))[examples.labels]
    )


def _summarised(signature: Signature, train: Examples, task: schema.Task) -> Signature:
    """Take scaling and categories from the training rows alone."""
    changes: dict[str, object] = {"classes": objective_kind(task).names(signature.classes)}
    if signature.columns:
        columns = features.summarise(train.take().inputs, signature.columns)
        changes |= {"columns": columns, "shape": [sum(column.width for column in columns)]}
    if signature.targets:
        changes["targets"] = features.summarise(train.labels, signature.targets)
    return signature.model_copy(update=changes)


def _hold_out(
    examples: Examples, share: float, seed: int, purpose: str
) -> tuple[Examples, Examples]:
    """Return the rows that are kept and those held out, with each group on one side."""
    groups = np.arange(len(examples))
    if examples.groups is not None:
        groups = np.unique(examples.groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    order = stream(seed, purpose).permutation(len(sizes))
    count = np.searchsorted(np.cumsum([0, *sizes[order]]), round(share * len(examples)))
    is_held = np.isin(groups, order[:count])
    return examples.select(np.flatnonzero(~is_held)), examples.select(np.flatnonzero(is_held))
