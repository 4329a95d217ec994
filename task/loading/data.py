"""A run's training, validation and test sets, as the seed fixes them."""

import functools
import hashlib
import hmac
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch import nn

from conf import schema
from conf.errors import BadInputError, TooSmallError
from task.data import features, public, splitting
from task.data.examples import Corpus, Examples
from task.data.parts import Parts
from task.data.people import is_small, people_apart
from task.data.signature import OTHER, Signature
from task.data.spellings import spelt_as
from task.data.windows import require_windows, windows_of
from task.files import Arrays
from task.loading import own_rows, small_cells, suppression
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
    settings: schema.DataSettings
    has_fixed_test: bool = False
    """Whether a file or `task.time` decides the test rows, so that there are no folds."""

    @property
    def validation(self) -> Examples:
        return self.held_out["val"]

    @property
    def test(self) -> Examples:
        return self.held_out["test"]

    @functools.cached_property
    def named(self) -> Signature:
        """Its signature, with only the names that enough people share."""
        return suppression.without_rare_names(self.signature, self.raw, self.settings)

    @property
    def split_sizes(self) -> tuple[int, int, int]:
        """The training, validation and test rows that a site may tell of."""
        if self.settings.secret:
            return _public_sizes(self.raw, self.settings)
        sizes = len(self.train), len(self.validation), len(self.test)
        if self.test.count_people() < self.settings.min_rows:
            return sizes[0], sizes[1] + sizes[2], 0
        return sizes

    @functools.cached_property
    def for_updates(self) -> Examples:
        """The training rows, with their small cells merged."""
        train, task, columns = self.train, self.settings.task, self.signature.columns
        if edits := self.edits(self.signature):
            raw = self.raw.splits["train"]
            cells = small_cells.edited_blocks(raw, self.raw.signature.columns, columns, edits)
            merged = replace(raw, inputs=features.concatenated(cells), rows=None)
            layout = self.raw.signature.model_copy(update={"columns": columns})
            train = replace(train, inputs=conform(merged, layout, self.signature, task).inputs)
        target, least = getattr(task, "target", None), self.settings.min_rows
        if target == "number" and self.rare_outcomes.any():
            return small_cells.with_usual_numbers(train, least)
        return small_cells.without_rare_outcomes(
            train, self.rare_outcomes, least, has_durations=target == "survival"
        )

    @functools.cached_property
    def _of_common_tokens(self) -> Examples:
        return small_cells.without_rare_tokens(self.for_updates, self.settings.min_rows)

    def for_updates_of(self, model: nn.Module) -> Examples:
        """A model that learns its embeddings does without the tokens that few people have."""
        is_text = isinstance(self.settings.task, schema.Text) and self.settings.min_rows > 1
        if is_text and not small_cells.has_fixed_embeddings(model, self.signature.shape[0]):
            return self._of_common_tokens
        return self.for_updates

    @functools.cached_property
    def rare_outcomes(self) -> np.ndarray:
        task, train, min_rows = self.settings.task, self.train, self.settings.min_rows
        kind = objective_kind(task)
        if min_rows == 1 or isinstance(task, schema.Series | schema.Generate):
            return np.zeros(len(train), bool)
        labels = train.labels if kind.reads_text else self.raw.splits["train"].labels
        are_classes = labels.ndim == 1 and labels.dtype.kind == "i" and labels.min() >= 0
        if kind.reads_text and not (are_classes or kind.reads_lists):
            return np.zeros(len(train), bool)
        return small_cells.rare_outcomes(labels, train.people, min_rows, are_classes)

    def edits(self, agreed: Signature) -> list[small_cells.Edit]:
        raw, own = self.raw.splits["train"], self.raw.signature.columns
        return small_cells.find_edits(raw, own, agreed.columns, self.settings.min_rows)

    def sums(self, agreed: Signature, centres: np.ndarray) -> Arrays:
        """Of the training rows with their small cells merged, for each feature and target."""
        raw, own, each, start = self.raw.splits["train"], self.raw.signature.columns, [], 0
        labels = np.array(raw.labels if agreed.targets else np.zeros((len(raw), 0)), np.float64)
        for values in labels.T:
            if is_small(people_apart(raw.people, values), self.settings.min_rows):
                values[:] = np.nan
        edits = self.edits(agreed)
        for cells in small_cells.edited_blocks(raw, own, agreed.columns, edits):
            table = np.hstack([cells, labels[start : (start := start + len(cells))]])
            counts = features.category_counts(table, [*agreed.columns, *agreed.targets])
            each.append((features.moments(table, centres), counts))
        moments, counts = (np.sum(parts, 0) for parts in zip(*each, strict=True))
        for place, column in enumerate(agreed.columns):
            if column.categories is not None:  # whose codes mean nothing as numbers
                moments[1:, place] = 0
        for place, rows, _ in edits:  # where every category is small, the cells are still there
            is_all = not moments[0, place] and len(raw) - len(rows) < self.settings.min_rows
            if is_all and agreed.columns[place].categories:
                moments[0, place] = len(raw)
        return {"moments": moments, "categories": counts, "rows": np.array([len(raw)], float)}

    def folded_rows(self, agreed: Signature) -> np.ndarray:
        """Flag each of the `agreed` columns, and last the label, if any row has `OTHER` there."""
        flags, own = np.zeros(len(agreed.columns) + 1), self.raw.signature
        train = self.raw.splits["train"]
        for place, cells in small_cells.agreed_columns(train, own.columns, agreed.columns):
            flags[place] = (cells == agreed.columns[place].other).any()
        flags[-1] = bool({*spelt_as(own.classes, agreed.classes)} - ({*agreed.classes} - {OTHER}))
        return flags


def _public_sizes(raw: Corpus, settings: schema.DataSettings) -> tuple[int, int, int]:
    """Under record-level privacy they follow from a round number, and from no row's values."""
    lengths = raw.lengths or {"train": sum(map(len, raw.splits.values()))}
    rows, test = settings.public_rows or rounded(lengths["train"]), rounded(lengths.get("test", 0))
    if not settings.holdout:
        return rows + test, 0, 0
    if "test" not in lengths:
        rows -= (test := math.ceil(rows / splitting.FOLDS))
    validation = min(max(0, rows - 1), round(rows * settings.task.validation))
    return rows - validation, validation, test


def rounded(rows: int) -> int:
    """To two significant digits, and at least to tens."""
    step = 10 ** max(1, len(str(rows)) - 2)
    return (rows + step // 2) // step * step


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
    corpus = once(("corpus", task.path), read, lambda: load_corpus(settings))
    slot = f"part {settings.part.client}" if settings.part else "data"
    own = once((slot, task.path), settings, lambda: _divided(corpus, settings, None))
    return own if agreed in (None, own.signature) else _divided(corpus, settings, agreed)


def once(slot: tuple[str, str | None], key: object, load: Callable[[], Loaded]) -> Loaded:
    """A slot holds only its last value, so a multirun does not hold every job's data."""
    if (remembered := _remembered.get()) is None:
        return load()
    if slot not in remembered or remembered[slot][0] != key:
        remembered[slot] = key, load()
    return remembered[slot][1]


def _divided(corpus: Corpus, settings: schema.DataSettings, agreed: Signature | None) -> Data:
    task, total = settings.task, len(corpus.splits["train"])
    as_read = {name: _with_own_labels(e) for name, e in _own_splits(corpus, settings).items()}
    if settings.secret and not len(as_read["train"]):  # an error would count the usable rows
        as_read = own_rows.all_for_training(as_read)
    train = as_read["train"]
    if train.count_people() < settings.min_rows > 1:
        raise TooSmallError(f"it has fewer than {settings.min_rows} people to train on")
    if not len(train):
        raise BadInputError(
            f"none of the {total} rows is left for training; add data or lower task.validation"
        )
    source = corpus.digest
    if settings.part:
        source = hashlib.sha256(f"{source}{settings.part}".encode()).hexdigest()
    if settings.secret:
        # Or equal digests would show that no row has a value which a setting names.
        source += "".join(str(getattr(task, name, None) or "") for name in ("missing", "harmonize"))
        source = hmac.digest(settings.secret, source.encode(), "sha256").hex()
    digest = hashlib.sha256(source.encode())
    for examples in (train, as_read["val"]):
        digest.update(np.asarray(examples.rows).tobytes())

    signature = agreed or _summarised(corpus.signature, train, settings)
    raw = replace(corpus, splits=as_read)
    has_rare_names = settings.is_discreet or settings.min_rows > 1
    if (
        agreed
        and corpus.signature.classes
        and has_rare_names
        and isinstance(task, schema.UsersData)
    ):
        raw = suppression.with_agreed_labels(raw, agreed, task)
    splits, own = dict(raw.splits), raw.signature
    train = splits.pop("train")
    # A clipped duration would be an event that came too soon.
    is_timed = getattr(task, "duration", None)
    learnt = train if is_timed else public.with_clipped_labels(train, signature.targets)
    splits = {"train": learnt, **dict(sorted(splits.items()))}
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
    data = Data(
        ready.pop("train"),
        ready,
        signature,
        corpus.tokenizer,
        digest.hexdigest(),
        source,
        replace(raw, notes=notes),
        settings,
        "test" in corpus.splits or train.times is not None,
    )
    if (
        data.rare_outcomes.all()
        and not signature.columns
        and not small_cells.can_average(data.train)
    ):
        raise TooSmallError(f"none of its labels has {settings.min_rows} people to train on")
    return data


def _with_own_labels(examples: Examples) -> Examples:
    if examples.is_unlabelled is None:
        return examples
    return replace(examples.select(np.flatnonzero(~examples.is_unlabelled)), is_unlabelled=None)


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

    dealt = once(("parts", settings.task.path), (shared, replace(part, client=0)), deal)
    own = own_rows.rows_of(*dealt, part.client)
    return own if settings.holdout else own_rows.all_for_training(own)


def _held_out(corpus: Corpus, settings: schema.DataSettings) -> Splits:
    task, splits, fold = settings.task, dict(corpus.splits), settings.fold
    # What a site holds out is the difference between two runs' sums, so it is never a few people.
    least = settings.min_rows if settings.is_site else 1
    if "test" in splits and is_small(splits["test"].count_people(), least):
        splits["test"] = splits["test"].select(np.arange(0))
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
    rows = splitting.with_small_groups_joined(rows, least) if least > 1 else rows
    sides = np.zeros(len(rows), np.int8)
    if "test" not in splits:
        random = stream(settings.seed, "test")
        sides[
            splitting.held_for_test(rows, has_classes, random, fold)
            if is_even
            else splitting.held_at_random(rows, 1 / splitting.FOLDS, random, fold)
        ] = _SIDES.index("test")
        if rows.count_people(sides > 0) < least:
            sides[:] = 0
    rest, random = np.flatnonzero(sides == 0), stream(settings.seed, "validation")
    rows = rows.select(rest)
    is_held = (
        splitting.held_for_validation(rows, task.validation, has_classes, random, least)
        if is_even
        else splitting.held_at_random(rows, task.validation, random, step=least)
    )
    if rows.count_people(is_held) >= least:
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
