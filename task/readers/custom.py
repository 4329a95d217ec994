"""`task._target_`: arrays from a user's own function."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import BadInputError
from conf.schema import CustomTask
from task.data.examples import Corpus, Examples, unlabelled
from task.data.nested import as_cell
from task.data.signature import Column, Signature, key, sort_classes
from task.objectives.lookup import objective_kind
from task.targets import call_target, find_target


def read_custom(task: CustomTask) -> Corpus:
    offered = {"path": task.path} if task.path else {}
    reads_text = objective_kind(task).reads_text
    given = call_target(find_target(task.target_), task, offered)
    try:
        if not isinstance(given, Mapping) or given.keys() - {"test"} != {"train"}:
            raise ValueError("the keys are not train and, optionally, test")
        splits = {split: _examples(*map(np.asarray, arrays)) for split, arrays in given.items()}
        if len({examples.inputs.shape[1:] for examples in splits.values()}) > 1:
            raise ValueError("train and test differ in shape")
        if objective_kind(task).reads_lists:
            splits = {s: replace(e, labels=_label_sets(e.labels)) for s, e in splits.items()}
        return _with_classes(splits) if reads_text else _with_numbers(splits)
    except (TypeError, ValueError) as error:
        raise BadInputError(
            f"{task.target_} must return {{'train': (inputs, labels)}}, but {error}"
        ) from None


def with_site_codes(corpus: Corpus) -> Corpus:
    """Number the sites that a loader names, in the order of its values."""
    given = {split: e.sites for split, e in corpus.splits.items() if e.sites is not None}
    if not given:
        return corpus
    values, places = np.unique(np.concatenate([*given.values()]), return_inverse=True)
    spellings = values.astype(str).tolist()
    codes = np.arange(len(values))
    if values.dtype.kind in "US":
        sites: dict[str, int] = {}
        codes = np.array([sites.setdefault(key(name), len(sites)) for name in spellings])
    by_rows = np.argsort(-np.bincount(places), kind="stable")[::-1]
    names = {codes[place]: spellings[place] for place in by_rows}  # the commonest spelling stays
    parts = np.split(codes[places], np.cumsum([*map(len, given.values())])[:-1])
    coded = {s: replace(corpus.splits[s], sites=p) for s, p in zip(given, parts, strict=True)}
    return replace(
        corpus, splits=corpus.splits | coded, site_names=[names[code] for code in sorted(names)]
    )


def read_array(path: Path, signature: Signature) -> Examples:
    try:
        inputs = _inputs(np.load(path, allow_pickle=False))
        if list(inputs.shape[1:]) != signature.shape:
            raise ValueError(f"its rows have shape {list(inputs.shape[1:])}")
    except (TypeError, ValueError, EOFError, AttributeError) as error:
        raise BadInputError(
            f"{path} must be a .npy array with rows of shape {signature.shape}, but {error}"
        ) from None
    return unlabelled(inputs)


def _inputs(array: np.ndarray) -> np.ndarray:
    # Whole numbers stay so, since a model may look them up.
    inputs = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
    if inputs.ndim < 2 or not len(inputs) or not np.isfinite(inputs).all():
        raise ValueError("the inputs are not rows of finite numbers")
    return inputs


def _examples(inputs: np.ndarray, labels: np.ndarray, sites: Any = None) -> Examples:
    if any(len(column) != len(inputs) for column in (labels, sites) if column is not None):
        raise ValueError("the arrays differ in length")
    if sites is not None and sites.dtype == object:  # whose bytes are addresses, not names
        sites = sites.astype(str)
    return Examples(_inputs(inputs), labels, sites=sites)


def _label_sets(labels: np.ndarray) -> np.ndarray:
    """Rows of 0 and 1 have labels named by their places. Texts already list theirs."""
    if labels.ndim == 1:
        return labels
    if labels.ndim > 2 or not np.isin(labels, (0, 1)).all():
        raise ValueError("the labels are not rows of 0 and 1")
    return np.array([as_cell([*map(str, np.flatnonzero(row))]) for row in labels])


def _with_classes(splits: dict[str, Examples]) -> Corpus:
    if any(examples.labels.ndim != 1 for examples in splits.values()):
        raise ValueError("a row has several labels")
    names = {split: examples.labels.astype(str).tolist() for split, examples in splits.items()}
    classes = sort_classes({name for labels in names.values() for name in labels})
    places = {name: place for place, name in enumerate(classes)}
    coded = {
        split: Examples(e.inputs, np.array([places[name] for name in names[split]]), sites=e.sites)
        for split, e in splits.items()
    }
    return Corpus(coded, Signature(classes=classes, shape=list(splits["train"].inputs.shape[1:])))


def _with_numbers(splits: dict[str, Examples]) -> Corpus:
    coded = {
        split: Examples(e.inputs, e.labels.astype(np.float64).reshape(len(e), -1), sites=e.sites)
        for split, e in splits.items()
    }
    if not all(np.isfinite(examples.labels).all() for examples in coded.values()):
        raise ValueError("a target is not finite")
    train = coded["train"]
    targets = [Column(name=f"y{output}") for output in range(train.labels.shape[1])]
    return Corpus(coded, Signature(classes=[], shape=list(train.inputs.shape[1:]), targets=targets))
