"""Blocks of test rows, which a jackknife leaves out in turn."""

import numpy as np

from task.data.examples import Examples
from task.data.splitting import units_of
from task.seeds import stream

BLOCKS = 30


def blocks_of(
    sites: np.ndarray, units: np.ndarray, order: np.ndarray, fewest: int = 1, most: int = BLOCKS
) -> np.ndarray:
    """Cut each site's rows, sorted by `order`, into even blocks of `fewest` units or more.

    A unit's rows stay together.
    """
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    line, sizes = np.lexsort((order[first], sites[first])), np.bincount(sites[first])
    home = sites[first]
    place = line.argsort() - (sizes.cumsum() - sizes)[home]
    count = (sizes // fewest).clip(1, most)[home]
    # Shifted by site, or all the small ones would fill the same few blocks.
    return ((place * count // sizes[home] * most // count + home) % most)[unit]


def site_blocks(test: Examples, seed: int, client: int, fewest: int) -> np.ndarray:
    """Rows of one group, or near in time, are not independent, so they are left out as one."""
    chance = stream(seed, "blocks", client).random(len(test))
    order = chance if test.times is None else test.times
    return blocks_of(np.full(len(test), client), units_of(test), order, fewest)
