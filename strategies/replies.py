"""What a client sends up, and the checks that a reply must pass before it counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from flwr.common import EvaluateRes, FitRes

from strategies.wire import MalformedError, from_parameters, unpack
from task.files import Arrays
from task.scoring import Scoring
from task.weights import Weights

SPLITS = ("val", "test")


class Role(Enum):
    """What a section is, which decides its shape and how shared parts treat it."""

    UPDATE = auto()
    """A change to the trainable weights."""
    VARIATE = auto()
    """A float32 value for each trainable weight, which is not part of the model."""
    STATISTIC = auto()
    """One float64."""


class NotFiniteError(MalformedError):
    """A reply holds NaN or infinity, which is how a diverged client answers."""


@dataclass(frozen=True)
class Reply:
    """An accepted reply."""

    client: int
    sections: Arrays
    cohort_share: float
    """The client's share of the examples behind this round's accepted replies."""
    population_share: float
    """Its share of all clients' examples."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.sections[name]


def read_fit(result: FitRes, roles: Mapping[str, Role], weights: Weights, rows: int) -> Arrays:
    """Return the sections of a sound reply from a client that holds `rows` examples."""
    if result.num_examples != rows:
        raise MalformedError(f"claims {result.num_examples} examples, but holds {rows}")
    scalar = np.zeros(())
    expected = {
        name: scalar if role is Role.STATISTIC else weights.trainable
        for name, role in roles.items()
    }
    expected |= weights.sections() | {"loss": scalar, "examples": np.zeros((), np.int64)}
    del expected["trainable"]
    sections = _check(from_parameters(result.parameters), expected)
    if sections["examples"] < 1:
        raise MalformedError(f"claims to have trained on {sections['examples']} examples")
    return sections


def tally_sections(tallies: Mapping[str, Arrays]) -> Arrays:
    return {f"{split}.{name}": tallies[split][name] for split in SPLITS for name in tallies[split]}


def read_tallies(result: EvaluateRes, scoring: Scoring) -> dict[str, Arrays]:
    packed, empty = result.metrics.get("tallies"), scoring.empty()
    if not isinstance(packed, bytes):
        raise MalformedError("no counts")
    sections = _check(unpack(packed), tally_sections(dict.fromkeys(SPLITS, empty)))
    tallies = {split: {name: sections[f"{split}.{name}"] for name in empty} for split in SPLITS}
    rows = [scoring.rows(tally) for tally in tallies.values()]
    if None in rows or sum(filter(None, rows)) != result.num_examples:
        raise MalformedError("impossible counts")
    return tallies


def _check(sections: Arrays, expected: Arrays) -> Arrays:
    if sections.keys() != expected.keys():
        raise MalformedError(f"has sections {sorted(sections)}, not {sorted(expected)}")
    for name, array in sections.items():
        like = expected[name]
        if (array.shape, array.dtype) != (like.shape, like.dtype):
            raise MalformedError(
                f"{name} is {array.dtype}{list(array.shape)}, not {like.dtype}{list(like.shape)}"
            )
        if not np.isfinite(array).all():
            raise NotFiniteError(f"{name} is not finite")
    return sections
