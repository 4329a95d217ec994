"""Count people among rows. `persons` numbers each row's person, or is None if each row is one."""

import numpy as np


def count_people(persons: np.ndarray | None, where: np.ndarray) -> int:
    return int(np.count_nonzero(where)) if persons is None else len(np.unique(persons[where]))


def people_by(persons: np.ndarray | None, cells: np.ndarray, count: int) -> np.ndarray:
    """A row whose cell is NaN, or out of range, is in none."""
    is_in = (cells >= 0) & (cells < count)
    places = cells[is_in].astype(np.int64)
    if persons is not None:
        places = np.unique(persons[is_in].astype(np.int64) * count + places) % count
    return np.bincount(places, minlength=count)


def is_small(people: np.ndarray | int, min_rows: int) -> np.ndarray:
    """Flag the cells that hold someone, but too few."""
    return (np.asarray(people) > 0) & (np.asarray(people) < min_rows)


def people_apart(persons: np.ndarray | None, values: np.ndarray) -> int:
    """Return how many people lack the value that most rows have, if most rows share one."""
    if not len(values):
        return 0
    return count_people(persons, values != np.partition(values, len(values) // 2)[len(values) // 2])


def smoothed(
    values: np.ndarray, kinds: np.ndarray, persons: np.ndarray | None, min_rows: int
) -> np.ndarray:
    """Return values that keep only the mean and deviation of each group of `min_rows` people.

    A group is of one kind, and its people are neighbours in value. Its rows are spread evenly.
    """
    units = np.arange(len(values))
    if persons is not None:
        units = np.unique(kinds * (persons.max() + 1) + persons, return_inverse=True)[1]
    kind_of = np.zeros(units.max() + 1, np.int64)
    kind_of[units] = kinds
    ranks, sizes = _ranks(np.bincount(units, values) / np.bincount(units), kind_of)
    groups = kind_of * len(kind_of) + ranks * np.maximum(1, sizes // min_rows) // sizes
    groups = np.unique(groups, return_inverse=True)[1][units]
    ranks, sizes = _ranks(values, groups)
    means = np.bincount(groups, values)[groups] / sizes
    variances = np.bincount(groups, (values - means) ** 2)[groups] / np.maximum(1, sizes**3 - sizes)
    return means + np.sqrt(12 * variances) * (ranks - (sizes - 1) / 2)


def _ranks(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's rank within its group, and that group's size."""
    sizes, ranks = np.bincount(groups), np.empty(len(values), np.int64)
    ranks[np.lexsort((values, groups))] = np.arange(len(values))
    return ranks - (sizes.cumsum() - sizes)[groups], sizes[groups]
