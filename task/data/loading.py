"""A run's training, validation and test sets, as the seed fixes them."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data import features
from task.data.cache import load_corpus
from task.data.examples import Examples
from task.data.signature import Signature
from task.seeds import stream

TEST_SHARE = 0.2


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

    @property
    def validation(self) -> Examples:
        return self.held_out["val"]

    @property
    def test(self) -> Examples:
        return self.held_out["test"]


def load_data(config: schema.Config, agreed: Signature | None = None) -> Data:
    """Load the task, with the labels and scaling `agreed` with other sites, or else its own."""
    task, corpus = config.task, load_corpus(config)
    splits = dict(corpus.splits)
    total = len(splits["train"])
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out(
            splits["train"], TEST_SHARE, config.seed, "test"
        )
    train, splits["val"] = _hold_out(
        splits.pop("train"), task.validation, config.seed, "validation"
    )
    if not len(train):
        raise BadInputError(
            f"none of the {total} rows is left for training; add data or lower task.validation"
        )
    digest = hashlib.sha256(corpus.digest.encode())
    for examples in (train, splits["val"]):
        digest.update(np.asarray(examples.rows).tobytes())

    signature = agreed or _summarised(corpus.signature, train)
    return Data(
        conform(train, corpus.signature, signature, task),
        {name: conform(splits[name], corpus.signature, signature, task) for name in sorted(splits)},
        signature,
        corpus.tokenizer,
        digest.hexdigest(),
        corpus.digest,
    )


def is_standardized(task: schema.Task) -> bool:
    return getattr(task, "standardize", False)


def conform(examples: Examples, own: Signature, agreed: Signature, task: schema.Task) -> Examples:
    """Turn examples as their source gave them into what the model reads and predicts."""
    standardize = is_standardized(task)
    if agreed.columns:
        cells = examples.take().inputs
        inputs = features.encode(cells, own.columns, agreed.columns, standardize)
        examples = replace(examples, inputs=inputs, rows=None)
    if own.targets:
        labels = features.encode(examples.labels, own.targets, agreed.targets, standardize)
        return replace(examples, labels=labels)
    if not own.classes:
        return examples
    places = {name: place for place, name in enumerate(agreed.classes)}
    return replace(examples, labels=np.array([places[n] for n in own.classes])[examples.labels])


def _summarised(signature: Signature, train: Examples) -> Signature:
    """Take scaling and categories from the training rows alone."""
    changes: dict[str, object] = {}
    if signature.columns:
        columns = features.summarise(train.take().inputs, signature.columns)
        changes = {"columns": columns, "shape": [sum(column.width for column in columns)]}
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
