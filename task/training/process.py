"""What training sets for its whole process, and how a user's own process is spared."""

import contextlib
import ctypes
import functools
import gc
import random
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_is_guest = ContextVar("is_guest", default=False)


def configure_process(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False  # cuDNN's default rounds fp32 to 10 bits
    torch.backends.cudnn.deterministic = True
    if not _is_guest.get():
        _tune_memory()


@functools.cache
def _tune_memory() -> None:
    """This cannot be undone."""
    gc.freeze()  # the collector need never walk what the imports made, which takes a second
    # Have glibc reuse large blocks. Fresh pages for each would cost more than filling them.
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """Leave the global generators, PyTorch's threads and cuDNN's flags as they were found."""
    cudnn, threads, token = torch.backends.cudnn, torch.get_num_threads(), _is_guest.set(True)
    flags = cudnn.allow_tf32, cudnn.deterministic
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(gpus)), torch.enable_grad():
            yield
    finally:
        _is_guest.reset(token)
        torch.set_num_threads(threads)
        cudnn.allow_tf32, cudnn.deterministic = flags
        random.setstate(python)
        np.random.set_state(numpy)
