"""Queries: the server asks for named float64 arrays, and gets their sum over the clients.

A query travels as a Flower evaluation. Under secure aggregation its answers are masked.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from flwr.common import Code, EvaluateRes, Scalar, Status

from strategies.transport import keys
from strategies.transport.wire import MalformedError, check_finite, check_shapes, pack, unpack
from task.files import Arrays

Shapes = Mapping[str, tuple[int, ...]]

SCORES, STATISTICS, NAMES = (keys.PREFIX + name for name in ("scores", "statistics", "names"))
NOISED_SCORES = f"{keys.PREFIX}noised scores"
"""The runtime's own questions."""
_ANSWER = f"{keys.PREFIX}answer"
_HEADER_BYTES = 2**20


class Ask(Protocol):
    def __call__(
        self, question: str, shapes: Mapping[str, int | tuple[int, ...]], /, **arguments: Any
    ) -> Arrays:
        """Return the sum over all training clients of their `answer(question, arguments)`."""


@dataclass
class Answers:
    by_client: dict[int, Arrays] = field(default_factory=dict)
    """In client order. Masked answers are one sum, under `EVERYONE`."""
    rejected: dict[int, MalformedError] = field(default_factory=dict)

    def total(self, shapes: Shapes) -> Arrays:
        """Add up, for each name, the answers that have it."""
        sums = {name: np.zeros(shape) for name, shape in shapes.items()}
        for answer in self.by_client.values():
            for name in answer.keys() & sums.keys():
                sums[name] += answer[name]
        return sums


def read_answers(
    results: Iterable[tuple[int, EvaluateRes]],
    shapes: Shapes,
    check: Callable[[Arrays], None] = lambda answer: None,
) -> Answers:
    answers, like = Answers(), {n: np.broadcast_to(0.0, shape) for n, shape in shapes.items()}
    for client, result in sorted(dict(results).items()):
        try:
            answer = sections_of(result, _HEADER_BYTES + sum(a.nbytes for a in like.values()))
            check_shapes(answer, like)
            check_finite(answer)
            check(answer)
            answers.by_client[client] = answer
        except MalformedError as error:
            answers.rejected[client] = error.with_traceback(None)
    return answers


def as_metrics(answer: Mapping[str, Any]) -> dict[str, Scalar]:
    """An evaluation's reply has no place for arrays, so they are packed into one of its metrics."""
    arrays = {
        n: v.detach().cpu().double() if hasattr(v, "detach") else v for n, v in answer.items()
    }
    packed = pack({name: np.asarray(v, np.float64) for name, v in arrays.items()})
    return {_ANSWER: zlib.compress(packed, 1)}  # a tally is mostly zeros


def as_result(answer: Mapping[str, Any]) -> EvaluateRes:
    return EvaluateRes(Status(Code.OK, ""), 0.0, 0, as_metrics(answer))


def sections_of(result: EvaluateRes, most_bytes: int = 0) -> Arrays:
    if not isinstance(packed := result.metrics.get(_ANSWER), bytes):
        raise MalformedError("no answer")
    try:
        return unpack(zlib.decompressobj().decompress(packed, most_bytes))
    except zlib.error as error:
        raise MalformedError(f"unreadable answer ({error})") from None
