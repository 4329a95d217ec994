"""Hold rows out for testing and validation. A group's rows always stay on one side."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.parts import Parts
from task.data.people import people_by

FOLDS = 5
MOST_TESTED = 0.5


def held_at_random(
    examples: Examples, share: float, random: Generator, fold: int = 0, step: int = 1
) -> np.ndarray:
    """Mark the `fold`-th run of shuffled rows. Built-in benchmarks are split so.

    Two shares mark the same units, or differ by `step` of them.
    """
    units = units_of(examples)
    sizes = np.bincount(units)
    order = random.permutation(len(sizes))
    edges = [round(share * n * len(examples)) for n in (fold, fold + 1)]
    start, stop = np.searchsorted(np.cumsum([0, *sizes[order]]), edges) // step * step
    return np.isin(units, order[start:stop])


def held_for_test(
    examples: Examples, has_classes: bool, random: Generator, fold: int
) -> np.ndarray:
    """Mark a fifth of each class at each site. The five folds mark every row once."""
    if examples.times is not None:
        return _latest_for_test(examples)
    units, classes, order = _lined_up(examples, has_classes, random)
    folds, sizes = np.empty(len(order), np.int64), np.bincount(classes)[classes]
    common = order[sizes[order] >= FOLDS]
    folds[common] = np.arange(len(common)) % FOLDS
    # Fold 0, the usual one, tests a rare class if that leaves two of it to learn from.
    rare = order[sizes[order] < FOLDS]
    rare = rare[np.argsort(classes[rare], kind="stable")]
    ranks = np.arange(len(rare)) - np.searchsorted(classes[rare], classes[rare])
    folds[rare] = np.where(sizes[rare] > 2, ranks, 1 + np.arange(len(rare)) % (FOLDS - 1))
    if len(order) > 2 and folds.all():
        folds[order] = np.arange(len(order)) % FOLDS
    return (folds == fold)[units]


def held_for_validation(
    examples: Examples, share: float, has_classes: bool, random: Generator, step: int = 1
) -> np.ndarray:
    """Mark `share` of each class at each site, but never the only example of a class.

    By time, two shares mark the same units, or differ by `step` of them.
    """
    if not round(share * len(examples)):
        return np.zeros(len(examples), bool)
    if examples.times is not None:
        return _latest(examples, share, step)
    units, classes, order = _lined_up(examples, has_classes, random)
    count = max(1, round(share * len(order)))
    spare = order[~np.isin(order, order[np.unique(classes[order], return_index=True)[1]])]
    is_held = np.zeros(len(order), bool)
    if count := min(count, len(spare)):
        is_held[spare[((np.arange(count) + random.random()) * len(spare) / count).astype(int)]] = (
            True
        )
    return is_held[units]


def units_of(examples: Examples) -> np.ndarray:
    """Number what is held out whole: each row with its group and its copies."""
    if (groups := linked(examples.groups, examples.copies)) is None:
        return np.arange(len(examples))
    return np.unique(groups, return_inverse=True)[1]


def first_of_units(examples: Examples) -> np.ndarray:
    """Return for each row the earliest of those that stay together with it."""
    units, times = units_of(examples), examples.times
    order = np.arange(len(units)) if times is None else np.argsort(times, kind="stable")
    return order[np.unique(units[order], return_index=True)[1]][units]


def linked(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Return groups that keep together all that either of these does."""
    if first is None or second is None:
        return second if first is None else first
    from scipy.sparse import coo_array, csgraph  # slow to import

    size = (start := first.max() + 1) + second.max() + 1
    links = coo_array((np.ones(len(first), bool), (first, start + second)), (size, size))
    return csgraph.connected_components(links, directed=False)[1][first].astype(np.int64)


def _sites(examples: Examples) -> np.ndarray:
    if examples.sites is None:
        return np.zeros(len(examples), np.int64)
    return np.unique(examples.sites, return_inverse=True)[1]


def _lined_up(
    examples: Examples, has_classes: bool, random: Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's unit, each unit's class, and the units by site, then class, then chance.

    Every n-th unit of that line is an even sample. A group's class is its rarest.
    """
    units, labels = (
        units_of(examples),
        examples.labels if has_classes else np.zeros(len(examples), int),
    )
    by_rarity = np.lexsort((labels, np.bincount(labels)[labels], units))
    rarest = by_rarity[np.unique(units[by_rarity], return_index=True)[1]]
    classes, sites = labels[rarest], _sites(examples)[rarest]
    shuffled = [random.permutation(codes.max(initial=0) + 1)[codes] for codes in (classes, sites)]
    return units, classes, np.lexsort((random.random(len(rarest)), *shuffled))


def _latest_for_test(examples: Examples) -> np.ndarray:
    is_held = _latest(examples, 1 / FOLDS)
    if 0 < is_held.mean() <= MOST_TESTED:
        return is_held
    if not (by_row := _latest(replace(examples, groups=None), 1 / FOLDS)).any():
        raise BadInputError("task.time has one value, so no rows are later than the rest")
    if by_row.mean() <= MOST_TESTED or not is_held.any():
        raise BadInputError(
            "the rows of an id or a group stay together, and most of them go on until the last "
            "task.time. To test on later rows of the same ids, name that column in task.accept, "
            "and not in task.group"
        )
    return is_held


def _latest(examples: Examples, share: float, step: int = 1) -> np.ndarray:
    """Mark each site's latest rows, as near `share` as keeps equal times together.

    A group's time is its latest.
    """
    assert examples.times is not None
    units, sites = units_of(examples), _sites(examples)
    times, is_held = (
        np.full(units.max() + 1, -np.inf),
        np.zeros(len(times_of := examples.times), bool),
    )
    np.maximum.at(times, units, times_of)
    times = _in_steps(times, step) if step > 1 else times
    for rows in Parts(sites):
        moments, counts = np.unique(times[units[rows]], return_counts=True)
        if len(later := len(rows) - np.cumsum(counts)[:-1]):
            is_held[rows] = times[units[rows]] > moments[np.abs(later - share * len(rows)).argmin()]
    return np.isin(units, units[is_held])


def _in_steps(times: np.ndarray, step: int) -> np.ndarray:
    """Make neighbouring times equal, from the latest, until `step` or more share each."""
    ordered, starts = np.sort(times), [len(times)]
    while starts[-1] >= step:
        starts.append(int(np.searchsorted(ordered, ordered[starts[-1] - step])))
    return np.searchsorted(ordered[starts[-2:0:-1]], times, "right").astype(np.float64)


def with_small_groups_joined(examples: Examples, min_rows: int) -> Examples:
    """Among groups such as wards, one of a few people goes where the largest does.

    Otherwise two seeds could give training rows that differ by those few.
    """
    if examples.groups is None:
        return examples
    groups = np.unique(examples.groups, return_inverse=True)[1]
    people = people_by(examples.people, groups, groups.max() + 1)
    is_few = people < min_rows
    if 2 * people[is_few].sum() >= people.sum():  # they are patients or families
        return examples
    return replace(examples, groups=np.where(is_few[groups], people.argmax(), groups))
