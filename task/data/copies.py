"""Find the rows that are copies of each other, so that no model is tested on what it learnt."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conf.validation import counted
from task import mapped
from task.data.examples import Corpus, Examples
from task.data.splitting import FOLDS

COMMON_SHARE, COMMON_ROWS = 0.1, 20
"""More equal rows than both of these are a usual input, such as "none", which new data have too."""
OVER_CHANCE, SIGNIFICANCE, MOST_MIXED = 3, 1e-3, 0.2
CUTS, CHUNK_BYTES = 12, 2**21
_LABEL = 2**32
"""A place that no feature has."""


def with_copies(corpus: Corpus) -> Corpus:
    """Mark the copies, and leave out the training rows that the test data repeat."""
    splits, notes = dict(corpus.splits), list(corpus.notes)
    keys = np.concatenate([_keys(examples) for examples in splits.values()])
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return corpus
    _, first, kinds, counts = np.unique(keys, True, True, True)
    labels = np.concatenate(
        [_hashes(e.labels.reshape(len(e), -1), _LABEL) for e in splits.values()]
    )
    is_copied = (counts > 1) & (counts <= max(COMMON_ROWS, COMMON_SHARE * len(keys)))
    is_copied &= len(counts) >= FOLDS  # or they could not fill the folds
    if _is_table(train := splits["train"]) and is_copied.any():
        is_mixed = np.bincount(kinds, labels != labels[first][kinds]) > 0
        cells = mapped.joined(block for examples in splits.values() for block in examples.blocks())
        cells = mapped.joined(
            mapped.take(cells, first[b]) for b in mapped.blocks(cells, len(first))
        )
        is_copied &= _are_copies(cells, counts, is_copied, is_mixed)
    alike = kinds
    if _is_table(train):  # where another label shows another person
        _, first, alike = np.unique(keys + labels, True, True)
    copies = np.where(is_copied[kinds], first[alike], np.arange(len(keys)))
    own = dict(zip(splits, np.split(copies, [len(train)]), strict=False))

    if "test" in splits:
        is_repeated = np.isin(own["train"], own["test"])
        if not is_repeated.any():
            is_repeated = _taken_for_test(*np.split(keys + labels, [len(train)]))
        if is_repeated.all():  # as when a model is to be fitted to every row
            kept = np.flatnonzero(~np.isin(keys[len(train) :], keys[: len(train)]))
            notes.append(
                "The test data repeat every training row, so "
                + (f"only {len(kept):,} of them are scored" if len(kept) else "none is scored")
                + "; without a test file, a fifth of the rows are held out"
            )
            splits["test"], own["test"] = splits["test"].select(kept), own["test"][kept]
        elif count := int(is_repeated.sum()):
            kept = np.flatnonzero(~is_repeated)
            splits["train"], own["train"] = train.select(kept), own["train"][kept]
            notes.append(f"Leaving out {counted(count, 'training row')} that the test data repeat")
    if count := sum(len(rows) - len(np.unique(rows)) for rows in own.values()):
        splits = {split: replace(splits[split], copies=rows) for split, rows in own.items()}
        notes.append(
            f"The data have {counted(count, 'repeated row')}. Copies stay together when rows are "
            "held out"
        )
    return replace(corpus, splits=splits, notes=notes)


def _is_table(examples: Examples) -> bool:
    return examples.offsets is None and examples.inputs.ndim == 2


def _keys(examples: Examples) -> np.ndarray:
    """Return 64 bits for each row, which are equal where a model would read the same."""
    inputs, offsets = examples.inputs, examples.offsets
    if _is_table(examples):
        keys = _hashes(inputs)
    else:
        rows = (
            (row for block in mapped.blocks(inputs) for row in inputs[block])
            if offsets is None
            else (inputs[a:b] for a, b in itertools.pairwise(offsets))
        )
        digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows)
        keys = np.frombuffer(digests, np.uint64)
    return keys if examples.rows is None else keys[examples.rows]


def _hashes(cells: np.ndarray, start: int = 0) -> np.ndarray:
    """A row's hash is the sum of its cells', so that of any columns follows by subtraction.

    `start` is the place of the first of these columns in the table.
    """
    places = np.arange(start, start + cells.shape[1], dtype=np.uint64)
    salts, sums = (places + 1) * np.uint64(0x9E3779B97F4A7C15), np.empty(len(cells), np.uint64)
    for rows in mapped.blocks(cells, size=CHUNK_BYTES):
        values = cells[rows].astype(np.float64) + 0.0  # -0 becomes 0
        values[np.isnan(values)] = np.nan
        bits = values.view(np.uint64) + salts
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            bits ^= bits >> shift
            bits *= np.uint64(factor)
        sums[rows] = (bits ^ (bits >> 31)).sum(1)
    return sums


def _are_copies(
    cells: np.ndarray, counts: np.ndarray, is_repeated: np.ndarray, is_mixed: np.ndarray
) -> bool:
    """Whether a table's equal rows are copies, and not different people who are alike by chance.

    All arguments are by distinct row. Copies have one label, and are far more than chance gives.
    """
    from scipy import special  # slow to import

    found = int((is_repeated & ~is_mixed).sum())
    if found < (1 - MOST_MIXED) * is_repeated.sum():
        return False
    for twins in _twins_by_chance(cells, counts):
        expected = np.minimum(1, twins / 2).sum()
        if found < OVER_CHANCE * expected or special.pdtrc(found - 1, expected) > SIGNIFICANCE:
            return False
    return True


def _twins_by_chance(cells: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield estimates of how many other rows would equal each distinct row by chance.

    The first takes all columns as independent. Real ones are not, so each of the others takes only
    two parts of a row as independent, and counts the other rows that share each part.
    """
    total, width, whole = counts.sum(), cells.shape[1], _hashes(cells)

    def sharing(hashes: np.ndarray) -> np.ndarray:
        kinds = np.unique(hashes, return_inverse=True)[1]
        return np.bincount(kinds, counts)[kinds]

    twins = np.full(len(cells), float(total))
    for place in range(width):
        twins *= sharing(_hashes(cells[:, place : place + 1])) / total
        if twins.sum() < SIGNIFICANCE:
            break
    yield twins
    before = np.zeros(len(cells), np.uint64)
    for start, stop in itertools.pairwise(np.unique(np.linspace(0, width, CUTS + 1).astype(int))):
        before += (block := _hashes(cells[:, start:stop], start))
        for part in (block, before):
            yield (sharing(part) - counts) * (sharing(whole - part) - counts) / total


def _taken_for_test(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Mark a training row for each equal test row, if test rows were plainly taken from those.

    Where rows are equal by chance, a test row has its like among the training rows no more often
    than a training row has.
    """
    from scipy import special  # slow to import

    _, kinds = np.unique(np.concatenate([train, test]), return_inverse=True)
    own, tested = np.split(kinds, [len(train)])
    usual, found = (np.bincount(own)[own] > 1).mean(), int(np.isin(tested, own).sum())
    is_plain = found > (1 + usual) / 2 * len(test)  # more than other patients would explain
    is_plain = is_plain and special.bdtrc(found - 1, len(test), usual) < SIGNIFICANCE**2
    if not (is_plain or np.array_equal(train, test)):
        return np.zeros(len(train), bool)
    order = np.argsort(own, kind="stable")
    ranks = (np.arange(len(own)) - np.searchsorted(own[order], own[order]))[order.argsort()]
    return ranks < np.bincount(tested, minlength=kinds.max() + 1)[own]
