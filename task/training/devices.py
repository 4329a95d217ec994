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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
