"""Handwritten 8x8 digits: scikit-learn's copy, or files in the layout of UCI's optdigits."""

from pathlib import Path

import numpy as np

from task.examples import Corpus, Examples, Signature
from task.sources.csv_files import Row, read_rows

PIXELS = 64
BRIGHTEST = 16


def read_digits(files: dict[str, Path]) -> Corpus:
    if files:
        tables = {split: _read_table(path) for split, path in files.items()}
    else:
        from sklearn.datasets import load_digits  # slow to import

        tables = {"train": np.column_stack(load_digits(return_X_y=True))}
    digits = np.unique(np.concatenate([table[:, -1] for table in tables.values()]))
    splits = {
        split: Examples(
            (table[:, :-1] / BRIGHTEST).astype(np.float32), np.searchsorted(digits, table[:, -1])
        )
        for split, table in tables.items()
    }
    signature = Signature(classes=[str(int(digit)) for digit in digits], width=PIXELS)
    return Corpus(splits["train"], splits.get("test"), signature)


def _read_table(path: Path) -> np.ndarray:
    rows = read_rows(path, PIXELS + 1, f"{PIXELS} pixels, then the digit")
    return np.array([_numbers(row) for row in rows])


def _numbers(row: Row) -> list[float]:
    numbers = []
    for column, cell in enumerate(row.cells, start=1):
        try:
            numbers.append(float(cell))
        except ValueError:
            raise row.fault(f"column {column} must be a number, with no header", cell) from None
    if not all(0 <= pixel <= BRIGHTEST for pixel in numbers[:-1]):
        raise row.fault(f"pixels must lie between 0 and {BRIGHTEST}")
    if numbers[-1] not in range(10):
        raise row.fault("the last column must be a digit", row.cells[-1])
    return numbers
