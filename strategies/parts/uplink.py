"""A report's way from a client to the server: clipped, compressed, then checked and decoded."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from conf.schema import Config
from strategies.base.replies import DIRECTIONS, Role, check_finite, check_shapes, like
from strategies.parts.codecs import codec_for
from strategies.parts.privacy import clip
from strategies.transport.wire import MalformedError
from task.files import Arrays, State
from task.seeds import stream


class _Decoded(Mapping[str, np.ndarray]):
    """Decodes a section each time that it is read, so a cohort stays compressed in memory."""

    def __init__(self, sent: Arrays, decoders: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._sent, self._decoders = sent, decoders

    def __getitem__(self, name: str) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._decoders[name]() if name in self._decoders else self._sent[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)


@dataclass(frozen=True)
class Uplink:
    config: Config
    roles: Mapping[str, Role]
    round: int
    client: int

    def send(self, report: Arrays, state: State) -> tuple[Arrays, Arrays]:
        """Return what to send, and the report as the server will read it.

        What compression drops from an update is kept in `state`, and added to the next one.
        """
        privacy, codec = self.config.privacy, codec_for(self.config.codec)
        if privacy.noise:
            report = {"update": clip(report["update"], privacy.clip)}
        sent, received = dict(report), dict(report)
        for name in self._compressed(report) if codec else ():
            assert codec
            vector, draw = np.asarray(report[name], np.float32), self._draw(name)
            owed = f"unsent {name} of {len(vector)}"
            vector = vector + state[owed] if owed in state else vector
            sent[name] = codec.encode(vector, draw)
            received[name] = codec.decode(sent[name], len(vector), draw)
            if self.roles[name] is Role.UPDATE:
                state[owed] = vector - received[name]
        return sent, received

    def receive(self, sent: Arrays, expected: Arrays) -> Mapping[str, np.ndarray]:
        """Return the sections of a sound reply, or raise `MalformedError`."""
        decoders = {}
        if codec := codec_for(self.config.codec):
            sizes = {name: len(expected[name]) for name in self._compressed(expected)}
            expected = expected | {n: like(codec.size(size), np.uint8) for n, size in sizes.items()}
            for name in sizes.keys() & sent.keys():
                decoders[name] = functools.partial(
                    codec.decode, sent[name], sizes[name], self._draw(name)
                )
        sections = _Decoded(check_shapes(sent, expected), decoders)
        check_finite(sections)
        if sections.get("examples", 1) < 1:
            raise MalformedError(f"claims to have trained on {sections['examples']} examples")
        return sections

    def _compressed(self, sections: Arrays) -> list[str]:
        return [n for n in sections if self.roles.get(n) in DIRECTIONS and sections[n].size]

    def _draw(self, name: str) -> Callable[[], np.random.Generator]:
        return functools.partial(stream, self.config.seed, f"codec {name}", self.round, self.client)
