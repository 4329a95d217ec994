"""Spread many short jobs over a few long-lived processes, since each takes seconds to start."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import TypeVar

from conf.errors import RunFailedError
from undrift.engines.workers import processes

POLL_SECONDS = 0.1

Job = TypeVar("Job")
Result = TypeVar("Result")


def spread(
    work: Callable[[Job], Result],
    jobs: Iterator[Job | None],
    at_once: int,
    is_enough: Callable[[], bool],
    elsewhere: Callable[[Callable[[Job], Result], Job], futures.Future[Result]] | None = None,
) -> Generator[tuple[Job, Result]]:
    """Yield each job with its result as it ends. Once `is_enough`, abandon the rest.

    A job is drawn only when a process is free, so it may depend on the results so far. None says
    that the next must wait for another result. Jobs are submitted `elsewhere` if that is given.
    Otherwise, with `at_once` 1, all runs in this process.
    """
    if at_once == 1 and not elsewhere:
        while not is_enough() and (job := next(jobs, None)) is not None:
            yield job, work(job)
        return
    running: dict[futures.Future[Result], Job] = {}
    with contextlib.ExitStack() as stack:
        submit = elsewhere or stack.enter_context(processes(at_once)).submit
        while not is_enough():
            while len(running) < at_once and (job := next(jobs, None)) is not None:
                running[submit(work, job)] = job
            if not running:
                return
            for done in futures.wait(running, POLL_SECONDS, futures.FIRST_COMPLETED).done:
                if elsewhere and (error := done.exception()):
                    why = (str(error).strip() or repr(error)).splitlines()[-1]
                    raise RunFailedError(f"a job failed on the cluster: {why}")
                yield running.pop(done), done.result()
