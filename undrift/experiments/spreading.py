"""Spread many short jobs over a few long-lived processes, since each takes seconds to start."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, TypeVar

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
    with contextlib.nullcontext(elsewhere) if elsewhere else _processes(at_once) as submit:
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


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Callable[..., futures.Future[Any]]]:
    import loky

    from undrift.engines.workers import start_worker

    pool = loky.ProcessPoolExecutor(
        count,
        initializer=start_worker,
        initargs=(os.getpid(),),
        # loky takes 300 MB of growth for a leak and restarts the worker, but data take that.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "OPENBLAS_NUM_THREADS": "1"},
    )
    try:
        yield pool.submit
    except loky.BrokenProcessPool:
        raise RunFailedError(
            "a worker process died, perhaps for lack of memory; try fewer with workers=N"
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
