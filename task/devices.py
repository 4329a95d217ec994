"""Where a process computes."""

import torch
from torch import Tensor

from conf.errors import BadInputError
from conf.schema.common import Precision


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
    if index:  # or pinned memory, streams and libraries' handles would open a context on GPU 0
        torch.cuda.set_device(int(index))
    return torch.device(name)


def emulated_precisions(device: torch.device) -> list[Precision]:
    """Return those that `device` has no instructions for, and so computes slower than fp32."""
    native: dict[Precision, bool]
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)
        native = {"bf16": generation >= (8, 0), "fp16": generation >= (7, 0)}
    else:
        has = torch.cpu.get_capabilities().get
        native = {
            "bf16": any(map(has, ("avx512_bf16", "amx_bf16", "bf16"))),
            "fp16": any(map(has, ("avx512_fp16", "amx_fp16", "fp16_arith"))),
        }
    return [precision for precision, is_native in native.items() if not is_native]


def generator_of(device: torch.device) -> torch.Generator:
    """Return the generator that dropout draws from there."""
    if device.type == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    if device.type == "cpu":
        return tensor
    if torch.cuda.is_current_stream_capturing():  # a replay would read memory that has been freed
        raise RuntimeError("it copies a value to the GPU")
    return tensor.pin_memory().to(device, non_blocking=True)
