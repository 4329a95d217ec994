"""Lossy encodings of a float32 vector as bytes."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from conf import schema
from strategies.base.replies import DIRECTIONS, Lazy, Role, Sections
from strategies.base.replies import like as vector_like
from strategies.parts.chain import Part, Round
from strategies.transport.wire import MalformedError
from task.files import Arrays, State
from task.seeds import stream

SCALE_BLOCK = 512
"""Values that share one scale when quantised."""

Draw = Callable[[], np.random.Generator]
"""Gives the same stream to the client that encodes and the server that decodes."""


class Codec(ABC):
    @abstractmethod
    def size(self, count: int) -> int:
        """Return the bytes that `count` values take."""

    @abstractmethod
    def encode(self, vector: np.ndarray, draw: Draw) -> np.ndarray: ...

    @abstractmethod
    def decode(self, packed: np.ndarray, count: int, draw: Draw) -> np.ndarray: ...


@dataclass(frozen=True)
class Quantize(Codec):
    """Rounds to the nearest of evenly spaced levels, of which zero is one."""

    bits: int

    def size(self, count: int) -> int:
        return 4 * math.ceil(count / SCALE_BLOCK) + math.ceil(count * self.bits / 8)

    def encode(self, vector: np.ndarray, draw: Draw) -> np.ndarray:
        top = 2 ** (self.bits - 1) - 1
        scales = np.maximum.reduceat(np.abs(vector), range(0, len(vector), SCALE_BLOCK)) / top
        divisors = np.where(scales > 0, scales, 1).repeat(SCALE_BLOCK)[: len(vector)]
        levels = (np.rint(vector / divisors).clip(-top, top) + top).astype("<u2")
        bits = np.unpackbits(levels.view(np.uint8), bitorder="little").reshape(-1, 16)
        return _joined(scales, np.packbits(bits[:, : self.bits], bitorder="little"))

    def decode(self, packed: np.ndarray, count: int, draw: Draw) -> np.ndarray:
        scales, rest = np.split(packed, [4 * math.ceil(count / SCALE_BLOCK)])
        bits = np.zeros((count, 16), np.uint8)
        given = np.unpackbits(rest, count=count * self.bits, bitorder="little")
        bits[:, : self.bits] = given.reshape(count, self.bits)
        levels = np.packbits(bits, bitorder="little").view("<u2").astype(np.float32)
        levels -= 2 ** (self.bits - 1) - 1
        return levels * scales.view(np.float32).repeat(SCALE_BLOCK)[:count]


@dataclass(frozen=True)
class RandK(Codec):
    """Sends the values at random places, which the server draws for itself."""

    ratio: float

    def kept(self, count: int) -> int:
        return kept_count(self.ratio, count)

    def size(self, count: int) -> int:
        return 4 * self.kept(count)

    def encode(self, vector: np.ndarray, draw: Draw) -> np.ndarray:
        return _joined(vector[draw().choice(len(vector), self.kept(len(vector)), replace=False)])

    def decode(self, packed: np.ndarray, count: int, draw: Draw) -> np.ndarray:
        return _spread(packed, draw().choice(count, self.kept(count), replace=False), count)


class TopK(RandK):
    """Sends the largest values, and their places as numbers or as a bit mask if that is shorter."""

    def size(self, count: int) -> int:
        return 4 * self.kept(count) + min(4 * self.kept(count), math.ceil(count / 8))

    def encode(self, vector: np.ndarray, draw: Draw) -> np.ndarray:
        count, kept = len(vector), self.kept(len(vector))
        sizes = np.nan_to_num(np.abs(vector), nan=np.inf)  # divergence must reach the server
        least = np.partition(sizes, -kept)[-kept]
        mask = sizes > least
        mask[np.flatnonzero(sizes == least)[: kept - mask.sum()]] = True
        is_listed = self.size(count) == 8 * kept
        places = np.flatnonzero(mask).astype(np.uint32) if is_listed else np.packbits(mask)
        return _joined(vector[mask], places)

    def decode(self, packed: np.ndarray, count: int, draw: Draw) -> np.ndarray:
        kept = self.kept(count)
        values, given = np.split(packed, [4 * kept])
        is_listed = self.size(count) == 8 * kept
        places = given.view(np.uint32) if is_listed else np.flatnonzero(np.unpackbits(given))
        if len(places) != kept or places.max(initial=0) >= count:
            raise MalformedError("its compressed update names impossible places")
        return _spread(values, places, count)


class Compression(Part):
    """Error feedback: what the codec drops from an update is added to the client's next one."""

    name = "codec"

    def __init__(
        self, settings: schema.Quantize | schema.Sparsify, roles: Mapping[str, Role], seed: int
    ) -> None:
        self._roles, self._seed = roles, seed
        if isinstance(settings, schema.Quantize):
            self._codec: Codec = Quantize(settings.bits)
        else:
            self._codec = (TopK if settings.name == "topk" else RandK)(settings.ratio)

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        sent, decoded = dict(report), dict(report)
        for name in self._compressed(report):
            vector, draw = np.asarray(report[name], np.float32), self._draw(name, round_, client)
            owed = f"unsent {name} of {len(vector)}"
            vector = vector + state[owed] if owed in state else vector
            sent[name] = self._codec.encode(vector, draw)
            decoded[name] = self._codec.decode(sent[name], len(vector), draw)
            if self._roles[name] is Role.UPDATE:
                state[owed] = vector - decoded[name]
        return sent, decoded

    def describe(self, like: Arrays) -> Arrays:
        sizes = {name: self._codec.size(len(like[name])) for name in self._compressed(like)}
        return like | {name: vector_like(size, np.uint8) for name, size in sizes.items()}

    def decode(self, sent: Sections, like: Arrays, round_: Round, client: int) -> Sections:
        decoders = {
            name: functools.partial(
                self._codec.decode, sent[name], len(like[name]), self._draw(name, round_, client)
            )
            for name in self._compressed(like)
        }
        return Lazy(sent, decoders)

    def _compressed(self, sections: Arrays) -> list[str]:
        return [n for n in sections if self._roles.get(n) in DIRECTIONS and sections[n].size]

    def _draw(self, name: str, round_: Round, client: int) -> Draw:
        return functools.partial(stream, self._seed, f"codec {name}", round_.number, client)


def kept_count(ratio: float, count: int) -> int:
    """Round up, but not because 0.07 * 100 is a little over 7."""
    return min(count, max(1, math.ceil(round(ratio * count, 6))))


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.view(np.uint8) for part in parts])


def _spread(values: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    vector = np.zeros(count, np.float32)
    vector[places] = values.view(np.float32)
    return vector
