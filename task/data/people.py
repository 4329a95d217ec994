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
