"""Handwritten 8x8 digits: scikit-learn's copy, or files in the layout of UCI's optdigits."""

from pathlib import Path

import numpy as np

from task.data.examples import Corpus, Examples, unlabelled
from task.data.signature import Signature
from task.readers.locations import Sources
from task.readers.tables.rows import Row, headerless_rows

PIXELS = 64
BRIGHTEST = 16


def read_digits(sources: Sources) -> Corpus:
    tables = {split: _read_table(paths, PIXELS + 1) for split, paths in sources.files.items()}
    if not tables:
        from sklearn.datasets import load_digits  # slow to import

        tables = {"train": np.column_stack(load_digits(return_X_y=True))}
    digits = np.unique(np.concatenate([table[:, -1] for table in tables.values()]))
    splits = {
        split: Examples(_pixels(table), np.searchsorted(digits, table[:, -1]))
        for split, table in tables.items()
    }
    return Corpus(splits, Signature(classes=[str(int(d)) for d in digits], shape=[PIXELS]))


def read_new_digits(path: Path) -> Examples:
    return unlabelled(_pixels(_read_table([path], PIXELS)))


def _pixels(table: np.ndarray) -> np.ndarray:
    return np.asarray(table[:, :PIXELS] / BRIGHTEST, np.float32)


def _read_table(paths: list[Path], least: int) -> np.ndarray:
    layout = f"{PIXELS} pixels, then the digit"
    rows, _ = headerless_rows(paths, range(least, PIXELS + 2), layout, is_new=least == PIXELS)
    return np.array([_numbers(row) for row in rows])


def _numbers(row: Row) -> list[float]:
    numbers = []
    for column, cell in enumerate(row.cells, start=1):
        try:
            numbers.append(float(cell))
        except ValueError:
            raise row.fault(f"column {column} must be a number, with no header", cell) from None
    if not all(0 <= pixel <= BRIGHTEST for pixel in numbers[:PIXELS]):
        raise row.fault(f"pixels must lie between 0 and {BRIGHTEST}")
    if not all(digit in range(10) for digit in numbers[PIXELS:]):
        raise row.fault("the last column must be a digit", row.cells[-1])
    return numbers
