"""Spread many short jobs over a few long-lived processes, since each takes seconds to start."""

import os
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import TypeVar

from conf.errors import RunFailedError

POLL_SECONDS = 0.1

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Count the affinity, and a container's quota too."""
    import loky

    return int(loky.cpu_count())


def spread(
    work: Callable[[Job], Result],
    jobs: Iterator[Job | None],
    at_once: int,
    is_enough: Callable[[], bool],
) -> Generator[tuple[Job, Result]]:
    """Yield each job with its result as it ends. Once `is_enough`, abandon the rest.

    A job is drawn only when a process is free, so it may depend on the results so far. None says
    that the next must wait for another result. With `at_once` 1, all runs in this process.
    """
    if at_once == 1:
        while not is_enough() and (job := next(jobs, None)) is not None:
            yield job, work(job)
        return
    import loky

    from undrift.engines.local import start_worker

    pool = loky.ProcessPoolExecutor(
        at_once,
        initializer=start_worker,
        initargs=(os.getpid(),),
        # loky takes 300 MB of growth for a leak and restarts the worker, but data take that.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "OPENBLAS_NUM_THREADS": "1"},
    )
    running: dict[futures.Future[Result], Job] = {}
    try:
        while not is_enough():
            while len(running) < at_once and (job := next(jobs, None)) is not None:
                running[pool.submit(work, job)] = job
            if not running:
                return
            for done in futures.wait(running, POLL_SECONDS, futures.FIRST_COMPLETED).done:
                yield running.pop(done), done.result()
    except loky.BrokenProcessPool:
        raise RunFailedError(
            "a worker process died, perhaps for lack of memory; try fewer with workers=N"
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
