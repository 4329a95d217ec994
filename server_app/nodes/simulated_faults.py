"""Dropouts and stragglers, simulated from the seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from conf.schema import Faults
from task.seeds import stream

REPORTING = 2
"""The stage of secure aggregation, counted from 0, in which a client sends its masked report."""


@dataclass(frozen=True)
class SimulatedFaults:
    lost: dict[int, str]
    """Clients whose reply will not arrive, and why."""
    slow: list[int]
    stages: dict[int, int]
    """Under secure aggregation, the stage in which each lost client falls silent."""


def draw_faults(
    faults: Faults, seed: int, server_round: int, cohort: Sequence[int]
) -> SimulatedFaults:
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
    stages = {c: REPORTING if c in slow else int(random.integers(REPORTING + 1)) for c in lost}
    return SimulatedFaults(lost, sorted(slow), stages)
