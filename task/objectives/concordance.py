"""Harrell's concordance index, as two sums over pairs of rows."""

import numpy as np


def concordance(durations: np.ndarray, events: np.ndarray, risks: np.ndarray) -> tuple[float, int]:
    """Return how many pairs the risks put in the right order, and how many have a known order.

    An event comes before every longer duration, and before censoring at the same time. A tie in
    risk counts a half. It takes n log² n steps: each bit of the order splits the pairs in two.
    """
    order = np.unique(
        2 * np.unique(durations, return_inverse=True)[1] + ~events, return_inverse=True
    )[1]
    ranks, rows = np.unique(risks, return_inverse=True)[1], len(risks)
    twice_right = pairs = 0
    for bit in range(int(order.max(initial=0)).bit_length()):
        keys, is_later = (order >> (bit + 1)) * rows + ranks, (order >> bit) & 1 == 1
        later, earlier = np.sort(keys[is_later]), np.sort(keys[~is_later & events])
        start = earlier - earlier % rows
        first, below, up_to, end = (
            int(np.searchsorted(later, key).sum())
            for key in (start, earlier, earlier + 1, start + rows)
        )
        twice_right, pairs = twice_right + below + up_to - 2 * first, pairs + end - first
    return twice_right / 2, pairs
