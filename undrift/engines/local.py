"""The local engine: a Flower Grid whose nodes are calls in this process, or in a pool."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from undrift.engines.delivery import RUN_ID, Pool, assume_identity, deliver_all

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
        contexts = [self._context(message.metadata.dst_node_id) for message in messages]
        # A message outside the rounds is answered sooner than it is carried to a worker.
        letters = [*zip(messages, contexts, strict=True)]
        if self._pool is None or messages[0].metadata.message_type == MessageType.QUERY:
            outcomes, reasons = deliver_all(letters, self._is_batched)
        else:
            outcomes, reasons = self._pool.deliver(letters)
        for reason in sorted(reasons - self._noted):
            log.warning("engine=batched trains clients one at a time where %s", reason)
        self._noted |= reasons
        self.contexts.update((context.node_id, context) for _, context in outcomes)
        return [reply for reply, _ in outcomes]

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
