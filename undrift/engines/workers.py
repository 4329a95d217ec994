"""Worker processes, for clients and for jobs. This imports little, so that they start first."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import loky

from conf.errors import RunFailedError

IDLE_SECONDS = 600

_starting: list[futures.Future[int]] = []


def usable_cores() -> int:
    """Count the affinity, and a container's quota too."""
    return int(loky.cpu_count())


@contextlib.contextmanager
def processes(count: int, is_kept: bool = False) -> Iterator[futures.Executor]:
    """Kept workers serve the next block too, so that each imports PyTorch only once."""
    pool = _executor(count, is_kept)
    try:
        yield pool
    except BaseException as error:
        is_kept = False
        if isinstance(error, loky.BrokenProcessPool):
            raise RunFailedError(
                "a worker process died, perhaps for lack of memory; try fewer at once"
            ) from None
        raise
    finally:
        if not is_kept:
            pool.shutdown(kill_workers=True)


def start_early(workers: int) -> None:
    """Have the workers import PyTorch while this process does, and not after it."""
    _starting.append(_executor(min(workers, usable_cores()), is_kept=True).submit(int))


def _executor(count: int, is_kept: bool) -> Any:
    """Unlike Python's own executor, loky's does not run a user's script again in each worker."""
    futures.wait(_starting)  # loky would warn of a change of size while a job runs
    start = loky.get_reusable_executor if is_kept else loky.ProcessPoolExecutor
    return start(
        count,
        timeout=IDLE_SECONDS,
        initializer=_start_worker,
        initargs=(os.getpid(),),
        # loky takes 300 MB of growth for a leak and restarts the worker, but data take that.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "OPENBLAS_NUM_THREADS": "1"},
    )


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    gc.disable()  # which would walk what the imports make, again and again
    import torch

    from undrift.engines.delivery import assume_identity

    gc.freeze()
    gc.enable()
    assume_identity()
    if (gpus := torch.cuda.device_count()) > 1:  # workers are named LokyProcess-1, -2 and so on
        torch.cuda.set_device(
            int(re.split("[-:]", multiprocessing.current_process().name)[-1]) % gpus
        )


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
