"""Matrix products on the CPU, by whichever of PyTorch's two libraries is faster there.

PyTorch's default is MKL, which on AMD's processors with AVX-512 has half the speed of oneDNN. The
choice rests on the processor's type, never on a timing, so that one type always gives one result.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

BLOCK = 32
"""oneDNN compiles a kernel for each shape, so it gets rows in multiples of this many."""
FEW_ROWS = 2
"""Up to here, the cost of calling oneDNN is more than it saves."""


@functools.cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    is_amd = str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and onednn_takes(dtype)


def onednn_takes(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`, for a number of rows that varies."""
    if not prefers_onednn(rows.dtype):
        return rows @ matrix
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % BLOCK))
    return _linear(padded, matrix.t())[: len(rows)]


def summed_outer(wide: Tensor, narrow: Tensor) -> Tensor:
    """Return `wide.T @ narrow`, which is a weight's gradient."""
    whole = len(wide) - len(wide) % BLOCK
    if not whole or not prefers_onednn(wide.dtype):
        return wide.t() @ narrow
    # oneDNN copies a first factor that is transposed, so that is the smaller one.
    total = _linear(narrow[:whole].t(), wide[:whole].t())
    return total.addmm_(narrow[whole:].t(), wide[whole:]).t().contiguous()


def adder(matrix: Tensor, dtype: torch.dtype) -> Callable[[Tensor, Tensor], object]:
    """Return a function that does `total += rows @ matrix`, for many small batches of rows.

    The product may be taken in `dtype`.
    """
    plain = matrix.contiguous()
    if not prefers_onednn(dtype):
        return lambda total, rows: total.addmm_(rows, plain)
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.t().to(dtype).contiguous(), BLOCK // 2)

    def add(total: Tensor, rows: Tensor) -> Tensor:
        if rows.shape[0] <= FEW_ROWS:
            return total.addmm_(rows, plain)
        return total.add_(_linear(rows.to(dtype), packed))

    return add


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
