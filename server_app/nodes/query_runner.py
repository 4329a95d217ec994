"""Carry a query to the clients, masked or not, and read their answers."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from conf.validation import listed
from server_app.nodes.messenger import Absences, Messenger
from server_app.nodes.secure_exchange import SecureExchange
from strategies.privacy.masking import FEWEST_MASKED
from strategies.queries import answers
from strategies.queries.base import Query, Shapes
from strategies.queries.suppression import withheld
from strategies.transport import fixed_point, keys
from strategies.transport.flower import ClientProxy
from strategies.transport.wire import pack, payload_bytes
from task.files import Arrays

log = logging.getLogger("undrift")

Instructions = Sequence[tuple[ClientProxy, EvaluateIns]]


@dataclass(frozen=True)
class Audience:
    """Who is asked, and about what."""

    clients: Sequence[int]
    fewest: int
    """Answers, without which the query fails."""
    model: Parameters | None = None
    address: Callable[[int], Mapping[str, Scalar]] = lambda client: {}
    at_once: int | None = None
    """Simulated clients are asked a few at a time, since each message may hold a model."""

    def groups(self) -> Iterator[Sequence[int]]:
        size = self.at_once or len(self.clients) or 1
        return (self.clients[n : n + size] for n in range(0, len(self.clients), size))


@dataclass
class QueryRunner:
    """Counts the traffic of its queries, and who left the last one unanswered."""

    federation: Messenger
    config: Config
    traffic: dict[str, int] = field(default_factory=lambda: {"bytes_up": 0, "bytes_down": 0})
    absences: Absences = field(default_factory=dict)

    def each(self, query: Query, audience: Audience) -> dict[int, Arrays]:
        if self.config.egress.is_masked and not query.is_never_masked:
            raise BadInputError(f"secure aggregation hides each site's {query.describe()}")
        return dict(self._each(query, audience, query.shapes(), {}))

    def sum(
        self, query: Query, audience: Audience, masked: bool = False, partial: bool = False
    ) -> Arrays:
        masked = masked or self.config.egress.is_masked
        if masked and len(audience.clients) < FEWEST_MASKED:
            raise BadInputError(f"masking {query.describe()} needs {FEWEST_MASKED} or more sites")
        is_checked = self.federation.has_thresholds and query.has_support() and not partial
        if is_checked and (flags := self._pooled_flags(query, audience, masked)) is not None:
            total = self._masked(query, audience, query.shapes(), {answers.POOLED: pack(flags)})
            return total | {n: np.where(is_out, np.nan, total[n]) for n, is_out in flags.items()}
        if masked:
            return self._masked(query, audience, query.shapes(), {})
        total = {name: np.zeros(shape) for name, shape in answers.as_tuples(query.shapes()).items()}
        for client, answer in self._each(query, audience, query.shapes(), {}):
            if query.is_whole and not partial and any(np.isnan(a).any() for a in answer.values()):
                raise BadInputError(f"{self.federation.who(client)}: {query.refusal({})}")
            for name, values in answer.items():
                total[name] += np.nan_to_num(values) if partial else values
        return total

    def _pooled_flags(self, query: Query, audience: Audience, masked: bool) -> Arrays | None:
        """Return what a masked sum must withhold, or None if the sites can answer in the clear.

        This comes before any answer, since those in the clear could be taken from a masked sum.
        """
        known, key = self.federation.checked_queries, _identity(query, audience, masked)
        if query.support_ignores and key in known:
            return known[key]
        flags = None
        if masked or self._is_masked_unasked(query, audience):
            shapes = query.support_shapes()
            flags = withheld(query, self._masked(query, audience, shapes, {answers.SUPPORT: True}))
            if flags and query.is_whole:
                raise BadInputError(f"at all sites together, {query.refusal(flags)}")
        if query.support_ignores:
            known[key] = flags
        return flags

    def _is_masked_unasked(self, query: Query, audience: Audience) -> bool:
        shapes = {**query.support_shapes(), answers.NEEDS_MASKING: ()}
        thin = {
            client: found
            for client, flags in self._each(query, audience, shapes, {answers.SUPPORT: True})
            if (found := {name: is_out for name, is_out in flags.items() if is_out.any()})
        }
        can_mask = len(audience.clients) >= FEWEST_MASKED
        for client, flags in thin.items() if query.is_whole and not can_mask else ():
            raise BadInputError(
                f"{self.federation.who(client)}: {query.refusal(flags)}. With {FEWEST_MASKED} or "
                "more sites its sums would be masked, which allows that"
            )
        if thin and can_mask and query.describe() not in self.federation.masked_unasked:
            self.federation.masked_unasked.add(query.describe())
            log.info(
                "Too few people stand behind part of %s at %s, so all sites mask their sums",
                query.describe(),
                listed([self.federation.who(client) for client in thin]),
            )
        return bool(thin) and can_mask

    def _each(
        self, query: Query, audience: Audience, shapes: Shapes, orders: Mapping[str, Scalar]
    ) -> Iterator[tuple[int, Arrays]]:
        self.absences = {}
        for group in audience.groups():
            results = self.results(self._instructions(query, audience, group, orders))
            read = answers.read_answers(((int(p.cid), result) for p, result in results), shapes)
            self.absences |= {client: str(error) for client, error in read.rejected.items()}
            yield from read.by_client.items()
        self._require(query, audience)

    def _masked(
        self, query: Query, audience: Audience, shapes: Shapes, orders: Mapping[str, Scalar]
    ) -> Arrays:
        self.absences, total = {}, None
        instructions = self._instructions(query, audience, audience.clients, orders)
        if len(instructions) >= audience.fewest:
            total = self.masked(query, instructions, shapes, audience.fewest)
        self._require(query, audience)
        if total is None:
            raise RunFailedError(
                f"too few sites stayed to unmask the sum of {query.describe()}, which needs "
                f"{FEWEST_MASKED} and a majority ({self.federation.causes(self.absences)})"
            )
        return total

    def _instructions(
        self, query: Query, audience: Audience, group: Sequence[int], orders: Mapping[str, Scalar]
    ) -> Instructions:
        present, shared = self.federation.all(), answers.instruction(query, audience.model)
        self.absences |= {client: "not connected" for client in group if str(client) not in present}
        config = {**shared.config, **orders}
        return [
            (present[str(c)], EvaluateIns(shared.parameters, {**config, **audience.address(c)}))
            for c in group
            if str(c) in present
        ]

    def _require(self, query: Query, audience: Audience) -> None:
        causes = self.federation.causes(self.absences)
        if (answered := len(audience.clients) - len(self.absences)) < audience.fewest:
            raise RunFailedError(
                f"{query.describe()} had {answered} usable answers, and needs "
                f"{audience.fewest} ({causes})"
            )
        if causes:
            log.warning("The sums of %s leave out %s", query.describe(), causes)

    def results(self, instructions: Instructions) -> list[tuple[ClientProxy, EvaluateRes]]:
        results, absences = self.federation.evaluate(instructions)
        self.absences |= absences
        self.traffic["bytes_down"] += sum(payload_bytes(ins) for _, ins in instructions)
        self.traffic["bytes_up"] += sum(payload_bytes(res) for _, res in results)
        return results

    def masked(
        self, query: Query, instructions: Instructions, shapes: Shapes, fewest: int
    ) -> Arrays | None:
        """A sum of under `fewest` answers is never unmasked."""
        if not instructions:
            return None
        base, sizes = fixed_point.limb_range(len(instructions)), answers.as_tuples(shapes)
        orders = {keys.MASKING_WEIGHT: 1, keys.MASKING_RANGE: base}
        packing = answers.packing(query, instructions[0][1].config | orders)
        exchange = SecureExchange(self.federation, sum(packing.sizes(sizes).values()), fewest)
        exchange.run(
            1, [(p, FitIns(ins.parameters, ins.config | orders)) for p, ins in instructions]
        )
        self.absences |= exchange.absences
        self.traffic["bytes_down"] += exchange.bytes_down
        self.traffic["bytes_up"] += exchange.bytes_up
        if not exchange.results:
            return None
        [mean] = parameters_to_ndarrays(exchange.results[0][1].parameters)
        return packing.arrays(mean * len(exchange.results), sizes)


def _identity(query: Query, audience: Audience, masked: bool) -> bytes:
    digest = hashlib.sha256(repr((type(query), [*audience.clients], masked)).encode())
    for name, value in query:
        if name not in query.support_ignores:
            digest.update(pack({name: value}) if hasattr(value, "shape") else repr(value).encode())
    return digest.digest()
