"""Sums of float64 values through SecAgg+, which adds only small whole numbers exactly.

A value is written in fixed point, and each digit of it, a limb, is masked and summed on its own.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conf.errors import BadInputError
from task.files import Arrays

MODULUS_BITS = 32


class Span(NamedTuple):
    """The bits of a fixed-point number after its point, and before it."""

    fraction: int
    whole: int


USUAL = Span(64, 104)
COUNTS = Span(0, 28)
SQUARES = Span(360, 300)
"""Enough for sums of the squares of any float32 values."""


def limb_range(clients: int) -> float:
    """Return the clipping range at which SecAgg+'s levels for this cohort are whole numbers."""
    return 2.0 ** (MODULUS_BITS - clients.bit_length() - 1)


def _places(base: float, span: Span) -> np.ndarray:
    return 2.0 ** np.arange(-span.fraction, span.whole, np.log2(base))[::-1]


def to_limbs(values: np.ndarray, base: float, span: Span = USUAL) -> np.ndarray:
    if not (np.abs(values) < 2.0**span.whole).all():
        raise BadInputError("a sum is not finite, or is too large for secure aggregation")
    limbs = []
    for place in _places(base, span):
        limbs.append(np.trunc(values / place))
        values = values - limbs[-1] * place
    return np.concatenate(limbs)


def from_limbs(sums: np.ndarray, base: float, span: Span = USUAL) -> np.ndarray:
    places = _places(base, span)
    return (np.rint(sums).reshape(len(places), -1) * places[:, None]).sum(0)


@dataclass(frozen=True)
class Packing:
    """Named arrays as the one vector that is masked."""

    base: float
    span_of: Callable[[str], Span]

    def vector(self, answer: Arrays) -> np.ndarray:
        parts = (to_limbs(answer[n].ravel(), self.base, self.span_of(n)) for n in sorted(answer))
        return np.concatenate([np.zeros(0), *parts])

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        return {
            name: math.prod(shapes[name]) * len(_places(self.base, self.span_of(name)))
            for name in sorted(shapes)
        }

    def arrays(self, sums: np.ndarray, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        sizes = self.sizes(shapes)
        return {
            name: from_limbs(part, self.base, self.span_of(name)).reshape(shapes[name])
            for name, part in zip(sizes, np.split(sums, np.cumsum([*sizes.values()])), strict=False)
        }
