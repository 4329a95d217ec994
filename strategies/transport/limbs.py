"""Sums of float64 values through SecAgg+, which adds only small whole numbers exactly.

A value is written in fixed point, and each digit of it, a limb, is masked and summed on its own.
"""

import numpy as np

from conf.errors import BadInputError

MODULUS_BITS = 32
FRACTION_BITS, WHOLE_BITS = 64, 104


def limb_range(clients: int) -> float:
    """Return the clipping range at which SecAgg+'s levels for this cohort are whole numbers."""
    return 2.0 ** (MODULUS_BITS - clients.bit_length() - 1)


def _places(base: float) -> np.ndarray:
    return 2.0 ** np.arange(-FRACTION_BITS, WHOLE_BITS, np.log2(base))[::-1]


def limb_count(base: float) -> int:
    return len(_places(base))


def to_limbs(values: np.ndarray, base: float) -> np.ndarray:
    if not (np.abs(values) < 2.0**WHOLE_BITS).all():
        raise BadInputError("a sum is not finite, or is too large for secure aggregation")
    limbs = []
    for place in _places(base):
        limbs.append(np.trunc(values / place))
        values = values - limbs[-1] * place
    return np.concatenate(limbs)


def from_limbs(sums: np.ndarray, base: float) -> np.ndarray:
    places = _places(base)
    return (np.rint(sums).reshape(len(places), -1) * places[:, None]).sum(0)
