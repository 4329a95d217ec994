"""Dropouts and stragglers, simulated from the seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from conf.schema import Faults
from task.seeds import stream


@dataclass(frozen=True)
class Trouble:
    lost: dict[int, str]
    """Clients whose reply will not arrive, and why."""
    slow: list[int]


def draw_trouble(faults: Faults, seed: int, server_round: int, cohort: Sequence[int]) -> Trouble:
    """Pick the shares of the cohort, rounded at random, and always spare one reply."""
    random = stream(seed, "trouble", server_round)
    order = random.permutation(cohort).tolist()
    dropouts, stragglers = (
        math.floor(share * len(order) + random.random())
        for share in (faults.dropout, faults.stragglers)
    )
    slow = order[dropouts : dropouts + stragglers]
    lost = dict.fromkeys(order[:dropouts], "simulated dropout")
    if not faults.keep_stragglers:
        lost |= dict.fromkeys(slow, "simulated straggler")
    lost.pop(order[-1] if order else -1, None)
    return Trouble(lost, sorted(slow))
