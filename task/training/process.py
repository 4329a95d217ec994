"""What training sets for its whole process, and how to restore a user's own process."""

import contextlib
import ctypes
import functools
import gc
import random
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
import torch
import torch.utils.deterministic

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_is_embedded = ContextVar("is_embedded", default=False)


def configure_process(threads: int) -> None:
    torch.set_num_threads(threads)
    # cuDNN's default rounds fp32 to 10 bits, and a library may have told other kernels to.
    _set_precisions("highest", False, ["ieee"] * len(_kernels()))
    torch.backends.cudnn.deterministic = True
    torch.backends.cuda.enable_cudnn_sdp(False)  # this attention has no repeatable backward pass
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if not _is_embedded.get():
        _tune_memory()


def _kernels() -> list[Any]:
    cudnn, mkldnn = cast(Any, torch.backends.cudnn), cast(Any, torch.backends.mkldnn)
    on_gpu = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    return [*on_gpu, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _set_precisions(products: str, cudnn_has_tf32: bool, precisions: list[str]) -> None:
    """PyTorch has older flags for the same thing, which raise when read if they disagree."""
    torch.set_float32_matmul_precision(products)
    torch.backends.cudnn.allow_tf32 = cudnn_has_tf32
    for kernels, precision in zip(_kernels(), precisions, strict=True):
        kernels.fp32_precision = precision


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
def deterministic_kernels(is_strict: bool) -> Iterator[None]:
    """Have a GPU add in a fixed order. Attention does so only if it `is_strict`, and then a kernel
    that cannot raises. Otherwise such a kernel warns."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(before, 1 + is_strict))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def preserving_global_state() -> Iterator[None]:
    """Leave the global generators, PyTorch's threads and its flags as they were found."""
    cudnn, threads, token = torch.backends.cudnn, torch.get_num_threads(), _is_embedded.set(True)
    memory, mkldnn = cast(Any, torch.utils.deterministic), cast(Any, torch.backends.mkldnn)
    flags = cudnn.deterministic, memory.fill_uninitialized_memory
    has_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    precisions = [kernels.fp32_precision for kernels in _kernels()]
    products = {"tf32": "high", "bf16": "medium"}.get(mkldnn.matmul.fp32_precision)
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(gpus)), torch.enable_grad():
            yield
    finally:
        _is_embedded.reset(token)
        torch.set_num_threads(threads)
        cudnn.deterministic, memory.fill_uninitialized_memory = flags
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn_attention)
        _set_precisions(products or "highest", precisions[1] == "tf32", precisions)
        random.setstate(python)
        np.random.set_state(numpy)
