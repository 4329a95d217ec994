"""What a client sends up, and the checks that a reply must pass before it counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from strategies.transport.wire import MalformedError
from task.files import Arrays

EVERYONE = -1
"""The `client` of a reply that stands for a whole cohort."""


class Role(Enum):
    """What a section is, which decides its shape and how shared parts treat it."""

    UPDATE = auto()
    """A change to the trainable weights."""
    VARIATE = auto()
    """A float32 value for each trainable weight, which is not part of the model."""
    STATISTIC = auto()
    """One float64."""
    BUFFER = auto()
    """float32 values that are never compressed, such as running statistics."""


DIRECTIONS = (Role.UPDATE, Role.VARIATE)


class NotFiniteError(MalformedError):
    """A reply holds NaN or infinity, which is how a diverged client answers."""


@dataclass(frozen=True)
class Reply:
    """An accepted reply."""

    client: int
    sections: Mapping[str, np.ndarray]
    cohort_share: float
    """The client's share of the examples behind this round's accepted replies."""
    population_share: float
    """Its share of all clients' examples."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.sections[name]


def like(size: int, dtype: type[np.generic] = np.float32) -> np.ndarray:
    """Return a vector that takes no memory, to say what a section must look like."""
    return np.broadcast_to(dtype(0), size)


def check_shapes(sections: Arrays, expected: Arrays) -> Arrays:
    if sections.keys() != expected.keys():
        raise MalformedError(f"has sections {sorted(sections)}, not {sorted(expected)}")
    for name, array in sections.items():
        model = expected[name]
        if (array.shape, array.dtype) != (model.shape, model.dtype):
            raise MalformedError(
                f"{name} is {array.dtype}{list(array.shape)}, not {model.dtype}{list(model.shape)}"
            )
    return sections


def check_finite(sections: Mapping[str, np.ndarray]) -> None:
    for name, array in sections.items():
        if not np.isfinite(array).all():
            raise NotFiniteError(f"{name} is not finite")
