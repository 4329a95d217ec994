"""Where a process computes."""

import contextlib
import ctypes

import torch
from torch import Tensor

from conf.errors import BadInputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def pick_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or a site's `cuda:N`."""
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise BadInputError(f"device={name} should be auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= gpus:
        seen = f"only {gpus}" if gpus else "no"
        raise BadInputError(f"device={name}, but PyTorch sees {seen} GPU here; use device=cpu")
    return torch.device(name)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Fresh pages for each would cost more than filling them."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
