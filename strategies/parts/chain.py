"""The one shape of a part, and a chain of them between an algorithm's two halves.

A report passes through the chain's parts in order on its way up, and in reverse on the server.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from flwr.common import Scalar

from strategies.base.replies import Reply, Sections
from strategies.transport.wire import check_shapes
from task.data.examples import Examples
from task.files import Arrays, State
from task.models.weights import Weights
from task.objectives.base import Objective


@dataclass(frozen=True)
class Round:
    """What the parts know of a round."""

    number: int
    start: Weights
    """The shared weights that it starts from."""
    orders: Mapping[str, Any] = field(default_factory=dict)
    """At a client: the runtime's instructions to it."""
    repliers: Sequence[int] = ()
    """On the server: whose replies arrived."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """On the server: what to log."""


class Part:
    """Each method passes its input on unchanged unless a part has something to do there."""

    name: ClassVar[str]
    """The key of its slice of the state, on either side."""

    def instruct(self, round_: Round, client: int) -> dict[str, Scalar]:
        """Server: return orders for a client."""
        return {}

    def prepare(self, examples: Examples, objective: Objective, round_: Round) -> Examples:
        """Client: return what to train on."""
        return examples

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        """Client: return what to send, and the report as the server will decode it."""
        return report, report

    def describe(self, like: Arrays) -> Arrays:
        """Return what `encode` makes of a report that has these shapes and types."""
        return like

    def decode(self, sent: Sections, like: Arrays, round_: Round, client: int) -> Sections:
        """Server: return one client's report, in the shapes of `like`."""
        return sent

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        """Server: return the replies that the algorithm aggregates."""
        return replies

    def step(self, step: np.ndarray, state: State) -> np.ndarray:
        """Server: return the step to take, given the algorithm's."""
        return step


class Chain(Part):
    """Keeps each part's state under keys that begin with its name."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts

    def instruct(self, round_: Round, client: int) -> dict[str, Scalar]:
        return {k: v for part in self.parts for k, v in part.instruct(round_, client).items()}

    def prepare(self, examples: Examples, objective: Objective, round_: Round) -> Examples:
        for part in self.parts:
            examples = part.prepare(examples, objective, round_)
        return examples

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        decoded = report
        for part in self.parts:
            own = _slice(state, part)
            report, decoded = part.encode(report, round_, client, own)
            state |= _named(own, part)
        return report, decoded

    def describe(self, like: Arrays) -> Arrays:
        for part in self.parts:
            like = part.describe(like)
        return like

    def decode(self, sent: Sections, like: Arrays, round_: Round, client: int) -> Sections:
        likes = [like]
        for part in self.parts:
            likes.append(part.describe(likes[-1]))
        check_shapes(sent, likes.pop())
        for part in reversed(self.parts):
            sent = part.decode(sent, likes.pop(), round_, client)
        return sent

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        for part in reversed(self.parts):
            replies = part.combine(replies, round_)
        return replies

    def step(self, step: np.ndarray, state: State) -> np.ndarray:
        for part in reversed(self.parts):
            own = _slice(state, part)
            step = part.step(step, own)
            state |= _named(own, part)
        return step


def _slice(state: State, part: Part) -> State:
    prefix = f"{part.name}."
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _named(own: State, part: Part) -> State:
    return {f"{part.name}.{key}": value for key, value in own.items()}
