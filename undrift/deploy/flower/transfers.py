"""Each instruction at the SuperLink, from its push until its reply is taken or it expires.

Flower hands over a reply as soon as its upload begins, so a run would wait behind the slowest site.
It also lets a whole reply expire untaken, and frees no expired message until the run ends.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from flwr.proto.message_pb2 import Metadata, ObjectTree
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PullAppMessagesResponse
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.superlink.servicer.runtime import runtime_handlers as runtime

KEEP_SECONDS = 600.0
"""The least for which a whole reply outlives its deadline, since the run may be busy."""


@dataclass
class _Transfer:
    instruction: Metadata
    expires: float
    reply: str = ""
    session: str = ""
    missing: list[str] = field(default_factory=list)
    """The reply's objects that are still to come."""
    arrived: PullAppMessagesResponse | None = None


class Transfers:
    def __init__(self, state: InMemoryLinkState) -> None:
        self._state, self._store = state, state.object_store
        self._open: dict[str, _Transfer] = {}
        """By the instruction's id."""
        self._uploads: dict[str, _Transfer] = {}
        """By the session in which the reply's objects come."""

    def begin(self, instructions: Iterable[Metadata]) -> None:
        self._expire()
        for each in instructions:
            self._open.setdefault(each.message_id, _Transfer(each, each.created_at + each.ttl))

    def begin_reply(self, reply: Metadata, tree: ObjectTree, session: str) -> None:
        asked = reply.reply_to_message_id
        is_stored = self._state.message_ins_id_to_message_res_id.get(asked) == reply.message_id
        if not (is_stored and (transfer := self._open.get(asked))):
            self._end_session(session)
            return
        self._uploads.pop(transfer.session, None)  # a stock node may try again
        self._uploads[session], transfer.session = transfer, session
        transfer.reply = reply.message_id
        transfer.missing = [part.object_id for part in iterate_object_tree(tree)]

    def prolong(self, session: str) -> None:
        """Flower would refuse an object that took over three minutes, whatever the deadline."""
        if (transfer := self._uploads.get(session)) and (
            record := self._state._object_push_sessions.get(session)
        ):
            record.expires_at = datetime.fromtimestamp(transfer.expires, UTC)

    def is_now_whole(self, session: str) -> bool:
        """Set the session's reply aside for the run, if its last object has come."""
        if not (transfer := self._uploads.get(session)):
            return False
        transfer.missing = [name for name in transfer.missing if not self._store.get(name)]
        if transfer.missing:
            return False
        del self._uploads[session]
        instruction = transfer.instruction
        transfer.arrived = self._pull([instruction.message_id], instruction.run_id)
        transfer.expires += max(instruction.ttl, KEEP_SECONDS)
        return True

    def abandon_uploads(self, node: int) -> None:
        for transfer in [*self._uploads.values()]:
            if transfer.instruction.dst_node_id == node:
                self._close(transfer)

    def take(self, asked: Iterable[str], run_id: int) -> PullAppMessagesResponse:
        """Return the whole replies to these instructions, and an error for each that has none."""
        self._expire()
        response, others = PullAppMessagesResponse(), []
        for name in asked:
            transfer = self._open.get(name)
            if transfer and transfer.arrived is not None:
                response.MergeFrom(transfer.arrived)
            elif not (transfer and self._is_uploading(transfer)):
                others.append(name)
        response.MergeFrom(self._pull(others, run_id))
        for reply in (message.metadata for message in response.messages_list):
            if transfer := self._open.get(reply.reply_to_message_id):
                self._close(transfer, keep=reply.message_id)
        return response

    def _is_uploading(self, transfer: _Transfer) -> bool:
        """Drop the half of a reply whose node has gone, so that Flower answers with an error."""
        if transfer.session not in self._uploads:
            return False
        nodes = self._state.get_node_info(node_ids=[transfer.instruction.dst_node_id])
        if not (is_online := any(node.online_until >= time.time() for node in nodes)):
            self._close(transfer)
        return is_online

    def _pull(self, asked: list[str], run_id: int) -> PullAppMessagesResponse:
        request = PullAppMessagesRequest(message_ids=asked)
        return runtime.pull_messages(request, self._state, Task(run_id=run_id))

    def _expire(self) -> None:
        now = time.time()
        for transfer in [each for each in self._open.values() if each.expires <= now]:
            self._close(transfer)

    def _close(self, transfer: _Transfer, keep: str = "") -> None:
        """Free its objects, but for a reply that the run is about to fetch."""
        name = transfer.instruction.message_id
        del self._open[name]
        self._uploads.pop(transfer.session, None)
        self._end_session(transfer.session)
        self._state.delete_messages({name})
        for root in {name, transfer.reply} - {keep}:
            self._store.delete(root)

    def _end_session(self, session: str) -> None:
        self._state._cleanup_push_session(session, cleanup_messages=False)
