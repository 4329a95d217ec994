"""Training that real sites have under way, and that no round waits for."""

from collections.abc import Sequence

from flwr.app import Error, Message, MessageType, RecordDict
from flwr.common import FitIns
from flwr.serverapp import Grid

from server_app.nodes.exchange import Pending
from strategies.transport.flower import ClientProxy, compat


class PendingFits:
    def __init__(self, grid: Grid, timeout: float) -> None:
        self._pending, self._timeout = Pending(grid, timeout), timeout
        self._started: dict[int, tuple[int, int]] = {}
        """By node: its client, and the round in which it started."""
        self._arrived: dict[int, RecordDict | Error] = {}

    def clients(self) -> set[int]:
        return {client for client, _ in self._started.values()}

    def start(self, server_round: int, instructions: Sequence[tuple[ClientProxy, FitIns]]) -> None:
        messages = [
            Message(
                compat.fitins_to_recorddict(ins, True),
                p.node_id,
                MessageType.TRAIN,
                ttl=self._timeout,
            )
            for p, ins in instructions
        ]
        self._started |= {p.node_id: (int(p.cid), server_round) for p, _ in instructions}
        if messages:
            self._pending.push(messages)

    def next(self) -> tuple[int, int, RecordDict | Error]:
        """Wait for a reply, and return its client, the round in which it started, and it."""
        while not self._arrived:
            self._arrived = self._pending.pull()
        node = next(iter(self._arrived))
        return *self._started.pop(node), self._arrived.pop(node)
