"""A round's instruction and its reply where a client is a call, and so needs no encoding."""

from typing import NamedTuple, Protocol, runtime_checkable

from flwr.app import Error
from flwr.common import FitIns, FitRes

from strategies.transport.protocol import Invitation


class Call(NamedTuple):
    node: int
    invitation: Invitation
    instruction: FitIns


@runtime_checkable
class DirectGrid(Protocol):
    takes_calls: bool

    def call(self, calls: list[Call]) -> list[FitRes | Error]:
        """Return what each node would reply to its instruction."""
