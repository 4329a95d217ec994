"""The local engine: a Flower Grid whose nodes are calls in this process, or in a pool."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common import FitIns, FitRes
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from strategies.transport.direct import Call
from strategies.transport.wire import Unpacked, from_parameters
from undrift.engines.delivery import (
    RUN_ID,
    Job,
    Reply,
    assume_identity,
    deliver_all,
    deliver_call,
    deliver_message,
)
from undrift.engines.pool import Pool

log = logging.getLogger("undrift")

FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


class LocalGrid(Grid):
    """Delivers every message to the ClientApp. Nothing is ever late, so timeouts do not apply."""

    def __init__(
        self, node_configs: Sequence[Mapping[str, Any]], workers: int = 1, is_batched: bool = False
    ) -> None:
        assume_identity()
        self._is_batched, self._noted = is_batched, set[str]()
        workers = min(workers, len(node_configs))
        self._pool = Pool(workers, is_batched) if workers > 1 else None
        self.is_simulation = node_configs == simulated_nodes(len(node_configs))
        self.takes_calls = self.is_simulation and type(self) is LocalGrid
        """A subclass may be there to see or alter the messages."""
        self._run = Run.create_empty(RUN_ID)
        self._message_ids = itertools.count()
        self._pending: dict[str, Message] = {}
        self._node_configs = node_configs
        nodes = range(FIRST_NODE_ID, FIRST_NODE_ID + len(node_configs))
        self.contexts: dict[int, Context | None] = dict.fromkeys(nodes)
        """None until a node's first message, since most of a large federation never get one."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self.contexts.keys()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {str(next(self._message_ids)): message for message in messages}
        for message_id, message in pushed.items():
            vars(message.metadata)["_message_id"] = message_id  # as Flower's own grids do
        self._pending |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        messages = [self._pending.pop(message_id) for message_id in message_ids]
        kinds = [(m.metadata.dst_node_id, m.metadata.message_type) for m in messages]
        jobs = [
            partial(deliver_message, m, self._context(m.metadata.dst_node_id)) for m in messages
        ]
        outcomes = self._deliver(jobs, kinds)
        self.contexts.update((context.node_id, context) for _, context in outcomes)
        return [reply for reply, _ in outcomes]

    def call(self, calls: list[Call]) -> list[FitRes | Error]:
        if not calls:
            return []
        common = calls[0].instruction.parameters  # which most strategies send to all
        unpacked, jobs = Unpacked(from_parameters(common)), []
        for call in calls:
            if call.instruction.parameters is common:
                call = call._replace(instruction=FitIns(unpacked, call.instruction.config))
            jobs.append(partial(deliver_call, call, self._node_configs[call.node - FIRST_NODE_ID]))
        return self._deliver(jobs, [(call.node, MessageType.TRAIN) for call in calls])

    def _deliver(self, jobs: Sequence[Job[Reply]], kinds: list[tuple[int, str]]) -> list[Reply]:
        # A message outside the rounds is answered sooner than it is carried to a worker.
        if self._pool is None or kinds[0][1] == MessageType.QUERY:
            replies, reasons = deliver_all(jobs, self._is_batched)
        else:
            replies, reasons = self._pool.deliver(jobs, kinds)
        for reason in sorted(reasons - self._noted):
            log.warning("engine=batched trains clients one at a time where %s", reason)
        self._noted |= reasons
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _context(self, node: int) -> Context:
        return self.contexts[node] or Context(
            RUN_ID, node, dict(self._node_configs[node - FIRST_NODE_ID]), RecordDict(), {}
        )


def simulated_nodes(clients: int) -> list[dict[str, Any]]:
    return [{"partition-id": client, "num-partitions": clients} for client in range(clients)]
