"""How much a client trains in a round: its rate, its steps and their batches."""

import math
from collections.abc import Iterator

import numpy as np

from conf.schema import Local


def learning_rate(local: Local, server_round: int) -> float:
    """Return `lr` in round 1, falling to the floor in round `schedule_rounds` and staying there."""
    if local.schedule == "constant":
        return local.lr
    done = min(1.0, (server_round - 1) / max(1, (local.schedule_rounds or 1) - 1))
    left = 1 - done if local.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return local.lr * (local.schedule_floor + (1 - local.schedule_floor) * left)


def step_count(local: Local, rows: int, work: float = 1.0) -> int:
    """Return the optimiser steps of a client that does the share `work` of its round."""
    return max(1, round(work * (local.steps or epoch_steps(local, rows) * (local.epochs or 1))))


def examples_seen(local: Local, rows: int, work: float = 1.0) -> int:
    epochs, steps = divmod(step_count(local, rows, work), epoch_steps(local, rows))
    return epochs * rows + steps * step_size(local, rows)


def epoch_steps(local: Local, rows: int) -> int:
    return math.ceil(rows / step_size(local, rows))


def step_size(local: Local, rows: int) -> int:
    """Return the examples in a full step of a client that has `rows`."""
    wanted = max(1, round(local.batch_share * rows)) if local.batch_share else local.batch_size
    return min(wanted, local.batch_size) * local.accumulate


def step_rows(local: Local, rows: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield each step's rows, through one shuffled epoch after another."""
    size = step_size(local, rows)
    while True:
        yield from chunks(random.permutation(rows), size)


def chunks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
