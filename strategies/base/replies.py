"""What a client sends up: named arrays, called sections, each with a role."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from strategies.transport import keys
from task.vectors import weighted_sum

Sections = Mapping[str, np.ndarray]

EVERYONE = -1
"""The `client` of a reply that stands for a whole cohort."""


class Role(Enum):
    """What a section is, which decides its shape and how shared parts treat it."""

    UPDATE = auto()
    """A change to the trainable weights. If it is the client's move divided by some number, send
    that as a statistic called `update_scale`, so that the logged drift describes the moves."""
    VARIATE = auto()
    """A float32 for each trainable weight that is no part of the model, as a control variate is."""
    STATISTIC = auto()
    """One float64."""
    BUFFER = auto()
    """float32 values that are never compressed, such as running statistics."""


DIRECTIONS = (Role.UPDATE, Role.VARIATE)


@dataclass(frozen=True)
class Reply:
    """An accepted report. `reply["name"]` is one of its sections. Replies come in client order."""

    client: int
    """Its id, or -1 for the one reply that a robust rule or noise makes of a whole cohort."""
    sections: Sections
    cohort_share: float
    """The client's share of the examples behind this round's accepted replies."""
    population_share: float
    """Its share of all clients' examples."""
    staleness: int = 0
    """The server's steps since the client started, which are 0 without a `buffer_size`."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.sections[name]


class Lazy(Sections):
    """Makes a section each time that it is read, so that a cohort stays compact in memory."""

    def __init__(self, given: Sections, makers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._given, self._makers = given, makers
        self._names = dict.fromkeys([*given, *makers])

    def __getitem__(self, name: str) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._makers[name]() if name in self._makers else self._given[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def with_plain_names(sections: Sections) -> Sections:
    """Offer the runtime's sections as `loss` and `examples`, unless the algorithm sends those."""
    names = {key.removeprefix(keys.PREFIX): key for key in (keys.LOSS, keys.EXAMPLES)}
    return Lazy(
        sections,
        {
            name: functools.partial(sections.__getitem__, key)
            for name, key in names.items()
            if key in sections and name not in sections
        },
    )


def weighted_mean(replies: Sequence[Reply], section: str) -> np.ndarray:
    """Return a section's mean by cohort share."""
    return weighted_sum((r[section] for r in replies), (r.cohort_share for r in replies))


def mean_statistic(replies: Sequence[Reply], section: str) -> float:
    return sum(reply.cohort_share * float(reply[section]) for reply in replies)


def like(size: int, dtype: type[np.generic] = np.float32) -> np.ndarray:
    """Return a vector that takes no memory, to say what a section must look like."""
    return np.broadcast_to(dtype(0), size)
