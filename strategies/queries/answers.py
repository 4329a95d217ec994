"""How a query and its answers travel: as a Flower evaluation, or masked as a round of SecAgg+."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.common import Code, EvaluateIns, EvaluateRes, Parameters, Scalar, Status

from conf.errors import BadInputError
from strategies.queries.base import Query, Shapes
from strategies.transport import fixed_point, keys
from strategies.transport.wire import (
    MalformedError,
    check_finite,
    check_shapes,
    pack,
    pack_config,
    to_parameters,
    unpack,
)
from task.files import Arrays
from task.targets import find_target, own_digest

SPEC, ARRAYS, CODE = (keys.PREFIX + name for name in ("spec", "arrays", "query code"))
SUPPORT = f"{keys.PREFIX}support"
"""Asks for what the site would withhold or, if masked, for its term of all sites' support."""
POOLED = f"{keys.PREFIX}pooled"
"""The flags of what all sites together withhold. A masked answer then loses nothing else."""
WITHHELD = f"{keys.PREFIX}withheld "
"""Prefixes an answer's flags for the values that it has set to 0."""
NEEDS_MASKING = f"{keys.PREFIX}needs masking"
_ANSWER = f"{keys.PREFIX}answer"
_HEADER_BYTES = 2**20
_SUPPORT_SPAN = fixed_point.Span(24, 28)


def target_of(kind: type[Query]) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def instruction(
    query: Query, model: Parameters | None = None, address: Mapping[str, Scalar] | None = None
) -> EvaluateIns:
    """`address` names the round and the client's state, if the query is about a strategy's."""
    arrays = {name: value for name, value in query if isinstance(value, np.ndarray)}
    config: dict[str, Scalar] = {keys.ROUND: 1, keys.VERSION: 0, **(address or {})}
    config |= {keys.QUERY: target_of(type(query)), SPEC: query.model_dump_json(exclude=set(arrays))}
    if arrays:
        config[ARRAYS] = pack(arrays)
    if code := own_digest([target_of(type(query))]):
        config[CODE] = code
    return EvaluateIns(model or to_parameters({}), config | pack_config(query.orders()))


def query_in(orders: Mapping[str, Any]) -> Query:
    """This imports the module that `orders` name, so a site's policy must have allowed that."""
    kind = find_target(target := str(orders[keys.QUERY]))
    if not (isinstance(kind, type) and issubclass(kind, Query)):
        raise BadInputError(f"{target} is not a subclass of undrift.Query")
    if orders.get(CODE, "") != own_digest([target]):
        raise BadInputError(f"its copy of the module of {target} differs from the server's")
    try:
        given = json.loads(orders[SPEC])
        given |= unpack(orders[ARRAYS]) if ARRAYS in orders else {}
        return kind.model_validate(given, strict=False)  # JSON has made lists of tuples
    except (KeyError, TypeError, ValueError):
        raise BadInputError(f"the fields of the query {target} are not valid") from None


def packing(query: Query, orders: Mapping[str, Any]) -> fixed_point.Packing:
    span = (lambda _: _SUPPORT_SPAN) if SUPPORT in orders else query.span
    return fixed_point.Packing(float(orders[keys.MASKING_RANGE]), span)


def as_tuples(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    return {name: tuple(map(int, np.atleast_1d(shape))) for name, shape in shapes.items()}


@dataclass
class Answers:
    by_client: dict[int, Arrays] = field(default_factory=dict)
    """In client order, with NaN for what is withheld. Masked ones are one sum, under `EVERYONE`."""
    rejected: dict[int, MalformedError] = field(default_factory=dict)


def read_answers(
    results: Iterable[tuple[int, EvaluateRes]],
    shapes: Shapes,
    check: Callable[[Arrays], None] = lambda answer: None,
) -> Answers:
    like = {name: np.broadcast_to(0.0, shape) for name, shape in as_tuples(shapes).items()}
    answers, most = Answers(), _HEADER_BYTES + 2 * sum(a.nbytes for a in like.values())
    for client, result in sorted(dict(results).items()):
        try:
            answer = sections_of(result, most)
            flags = {n: answer.pop(WITHHELD + n) for n in like if WITHHELD + n in answer}
            check_shapes(answer, like)
            check_shapes(flags, {name: like[name] for name in flags})
            check_finite(answer)
            check(answer)
            answers.by_client[client] = answer | {
                name: np.where(is_out, np.nan, answer[name]) for name, is_out in flags.items()
            }
        except MalformedError as error:
            answers.rejected[client] = error.with_traceback(None)
    return answers


def as_arrays(answer: Mapping[str, Any]) -> Arrays:
    return {
        name: np.asarray(v.detach().cpu().double() if hasattr(v, "detach") else v, np.float64)
        for name, v in answer.items()
    }


def as_result(answer: Mapping[str, Any]) -> EvaluateRes:
    """An evaluation's reply has no place for arrays, so they are packed into one of its metrics."""
    arrays = as_arrays(answer)
    # A tally is mostly zeros, while a Hessian takes longer to compress than to compute.
    is_sparse = 2 * sum(map(np.count_nonzero, arrays.values())) < sum(map(np.size, arrays.values()))
    packed = zlib.compress(pack(arrays), 1 if is_sparse else 0)
    return EvaluateRes(Status(Code.OK, ""), 0.0, 0, {_ANSWER: packed})


def sections_of(result: EvaluateRes, most_bytes: int = 0) -> Arrays:
    if not isinstance(packed := result.metrics.get(_ANSWER), bytes):
        raise MalformedError("no answer")
    try:
        return unpack(zlib.decompressobj().decompress(packed, most_bytes))
    except zlib.error as error:
        raise MalformedError(f"unreadable answer ({error})") from None
