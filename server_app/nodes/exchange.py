"""Send one message to each of several nodes, and sort what comes back."""

import time
from collections.abc import Iterable, Mapping, Sequence

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from conf.validation import printable
from strategies.transport.flower import ErrorCode, is_remote

PULL_SECONDS = 1.0
PULL_SHARE = 0.1
"""A pause between two pulls is this share of the wait so far, up to `PULL_SECONDS`."""


def exchange(
    grid: Grid, contents: Mapping[int, RecordDict], message_type: str, timeout: float
) -> tuple[dict[int, RecordDict], dict[int, Error]]:
    """Return the answers and the errors by node id. Every node is in one or the other."""
    if not contents:
        return {}, {}
    # The time to live keeps a node that was away from starting on a round that is over.
    messages = [Message(body, node, message_type, ttl=timeout) for node, body in contents.items()]
    if is_remote(grid):
        pending, replies = Pending(grid, timeout), dict[int, RecordDict | Error]()
        pending.push(messages)
        while pending:
            replies |= pending.pull()
    else:
        replies = _by_node(messages, grid.send_and_receive(messages, timeout=timeout))
    answers = {node: reply for node, reply in replies.items() if isinstance(reply, RecordDict)}
    errors = {node: reply for node, reply in replies.items() if isinstance(reply, Error)}
    silence = _silence(timeout)
    return answers, {node: errors.get(node, silence) for node in contents if node not in answers}


def reason(error: Error) -> str:
    """Return the last line, since Flower and Ray put tracebacks before it."""
    return printable(((error.reason or "").strip() or "unknown error").splitlines()[-1][:500])


class Pending:
    """Messages that are under way, at most one to each node."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid, self._timeout = grid, timeout
        self._waiting: dict[int, tuple[Message, str | None, float]] = {}
        """By node: its message, when it had connected, and when the message expires."""
        self._since = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def push(self, messages: Sequence[Message]) -> None:
        began, pushed = _activations(self._grid), set(self._grid.push_messages(messages))
        self._since = time.monotonic()
        for message in messages:
            node, is_sent = message.metadata.dst_node_id, message.metadata.message_id in pushed
            self._waiting[node] = message, began.get(node), self._since + self._timeout * is_sent

    def pull(self) -> dict[int, RecordDict | Error]:
        """Return what has come, by node, and pause if that is nothing.

        Flower misses a node that dies and is back between two polls, and waits out the timeout.
        """
        now, connected = time.monotonic(), _activations(self._grid)
        # Also those past their deadline, whose reply may have come in time while we were busy.
        asked = [message for message, _, _ in self._waiting.values()]
        replies = _by_node(asked, self._grid.pull_messages([m.metadata.message_id for m in asked]))
        for node, (message, began, end) in self._waiting.items():
            if _is_dropped(replies.get(node)):
                has_expired = time.time() >= message.metadata.created_at + self._timeout
                broken = Error(ErrorCode.MESSAGE_UNAVAILABLE, "its connection broke")
                replies[node] = _silence(self._timeout) if has_expired else broken
            elif now >= end:
                replies.setdefault(node, _silence(self._timeout))
            elif began and connected.get(node, began) != began:
                replies.setdefault(node, Error(ErrorCode.NODE_UNAVAILABLE, "it restarted"))
        self._waiting = {node: sent for node, sent in self._waiting.items() if node not in replies}
        if not replies:  # our own server has held the pull, and so has paused already
            pause = min(PULL_SECONDS, PULL_SHARE * max(1, now - self._since))
            time.sleep(max(0, now + pause - time.monotonic()))
        return replies


def _is_dropped(reply: RecordDict | Error | None) -> bool:
    return isinstance(reply, Error) and reply.code == ErrorCode.MESSAGE_UNAVAILABLE


def _silence(timeout: float) -> Error:
    return Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, f"no reply within {timeout:g} s")


def _activations(grid: Grid) -> dict[int, str]:
    nodes = grid.get_nodes() if is_remote(grid) else ()
    return {node.node_id: node.last_activated_at for node in nodes}


def _by_node(
    messages: Sequence[Message], replies: Iterable[Message]
) -> dict[int, RecordDict | Error]:
    # An error that the SuperLink writes for a node does not carry that node's id.
    nodes = {message.metadata.message_id: message.metadata.dst_node_id for message in messages}
    return {
        nodes[reply.metadata.reply_to_message_id]: (
            reply.error if reply.has_error() else reply.content
        )
        for reply in replies
        if reply.metadata.reply_to_message_id in nodes
    }
