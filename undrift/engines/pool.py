"""Deliver the local engine's messages in worker processes."""

import functools
import math
import sys
import time
from collections.abc import Sequence

from undrift.engines.delivery import Delivered, Job, Reply, deliver_all
from undrift.engines.workers import processes

CHUNKS_A_WORKER = 4


class Pool:
    def __init__(self, workers: int, is_batched: bool) -> None:
        self._workers, self._is_batched = workers, is_batched
        self._seconds: dict[tuple[int, str], float] = {}
        """How long each node last took over each type of message."""

    def deliver(self, jobs: Sequence[Job[Reply]], kinds: list[tuple[int, str]]) -> Delivered[Reply]:
        """`kinds` are each job's node and type of message."""
        chunks, replies, reasons = self._chunks(kinds), dict[int, Reply](), set[str]()
        answers = self._answers([[jobs[n] for n in chunk] for chunk in chunks])
        for chunk, ((part, why), seconds) in zip(chunks, answers, strict=True):
            replies.update(zip(chunk, part, strict=True))
            self._seconds.update((kinds[n], seconds / len(chunk)) for n in chunk)
            reasons |= why
        return [replies[n] for n in range(len(jobs))], reasons

    def _chunks(self, kinds: list[tuple[int, str]]) -> list[list[int]]:
        """A chunk's messages share one pickled copy of the model."""
        order = [*range(len(kinds))]
        if self._is_batched:  # whose rounding follows who trains together, so no clock may decide
            size = math.ceil(len(kinds) / self._workers)
        else:  # the slowest first, so that none is left to run alone at the end
            order.sort(key=lambda n: -self._seconds.get(kinds[n], math.inf))
            size = max(1, len(kinds) // (self._workers * CHUNKS_A_WORKER))
        return [order[n : n + size] for n in range(0, len(order), size)]

    def _answers(self, chunks: list[list[Job[Reply]]]) -> list[tuple[Delivered[Reply], float]]:
        with processes(self._workers, is_kept=True) as pool:
            return [*pool.map(functools.partial(_timed, sys.path, self._is_batched), chunks)]


def _timed(
    path: list[str], is_batched: bool, jobs: list[Job[Reply]]
) -> tuple[Delivered[Reply], float]:
    sys.path[:] = path  # a user's folder may have joined it since the worker started
    began = time.perf_counter()
    return deliver_all(jobs, is_batched), time.perf_counter() - began
