"""Hand the local engine's messages to the ClientApp, in this process or in a pool."""

import functools
import math
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import loky
from flwr.app import Context, Error, Message
from flwr.common import FitRes, Scalar
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from client_app import direct
from client_app.app import app
from conf.errors import RunFailedError
from strategies.transport.direct import Call
from task.models.products import KEEPS_BITS
from undrift.engines.batched import in_lockstep
from undrift.engines.workers import executor

RUN_ID = 1
CHUNKS_A_WORKER = 4

Reply = TypeVar("Reply")
Job = Callable[[], Reply]
"""Hands one node its message."""
Delivered = tuple[list[Reply], set[str]]
"""The replies, and why any clients could not be batched."""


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
        pool = executor(self._workers)
        try:
            return [*pool.map(functools.partial(_timed, sys.path, self._is_batched), chunks)]
        except loky.BrokenProcessPool:
            raise RunFailedError("a worker process died, perhaps for lack of memory") from None
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise


def _timed(
    path: list[str], is_batched: bool, jobs: list[Job[Reply]]
) -> tuple[Delivered[Reply], float]:
    sys.path[:] = path  # a user's folder may have joined it since the worker started
    began = time.perf_counter()
    return deliver_all(jobs, is_batched), time.perf_counter() - began


def deliver_all(jobs: Sequence[Job[Reply]], is_batched: bool) -> Delivered[Reply]:
    return in_lockstep(jobs) if is_batched else ([job() for job in jobs], set())


def deliver_message(message: Message, context: Context) -> tuple[Message, Context]:
    try:
        return app(message, context), context
    except Exception as error:
        return Message(_unforeseen(error), reply_to=message), context


def deliver_call(call: Call, node_config: Mapping[str, Scalar]) -> FitRes | Error:
    try:
        return direct.answer(call, node_config)
    except Exception as error:
        return _unforeseen(error)


def rounding_freely(job: Job[Reply]) -> Reply:
    token = KEEPS_BITS.set(False)
    try:
        return job()
    finally:
        KEEPS_BITS.reset(token)


def _unforeseen(error: Exception) -> Error:
    traceback.print_exception(error)  # most likely a fault in a strategy's own code
    return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))


def assume_identity() -> None:
    """Flower builds no Message outside its own runtimes without this."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, SUPERLINK_NODE_ID
