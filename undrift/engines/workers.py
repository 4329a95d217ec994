"""The local engine's worker processes. This imports little, so that they can be started first."""

import gc
import multiprocessing
import os
import re
import signal
import threading
import time
from concurrent import futures
from typing import Any

import loky

IDLE_SECONDS = 600

_starting: list[futures.Future[int]] = []


def executor(workers: int) -> Any:
    """It is reused by a multirun's next job, so PyTorch is imported once for each worker."""
    futures.wait(_starting)  # loky would warn of a change of size while a job runs
    return loky.get_reusable_executor(
        workers,
        timeout=IDLE_SECONDS,
        initializer=start_worker,
        initargs=(os.getpid(),),
        # loky takes 300 MB of growth for a leak and restarts the worker, but data take that.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"},
    )


def start_early(workers: int) -> None:
    """Have the workers import PyTorch while this process does, and not after it."""
    _starting.append(executor(min(workers, loky.cpu_count())).submit(int))


def start_worker(parent: int) -> None:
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
