"""Send one message to each of several nodes, and sort what comes back."""

import time
from collections.abc import Iterable, Mapping, Sequence

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

from conf.validation import printable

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
    if isinstance(grid, HttpGrid):
        replies = _watching_restarts(grid, messages, timeout)
    else:
        replies = _by_node(messages, grid.send_and_receive(messages, timeout=timeout))
    answers = {node: reply for node, reply in replies.items() if isinstance(reply, RecordDict)}
    errors = {node: reply for node, reply in replies.items() if isinstance(reply, Error)}
    silence = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, f"no reply within {timeout:g} s")
    return answers, {node: errors.get(node, silence) for node in contents if node not in answers}


def reason(error: Error) -> str:
    """Return the last line, since Flower and Ray put tracebacks before it."""
    return printable(((error.reason or "").strip() or "unknown error").splitlines()[-1][:500])


def _watching_restarts(
    grid: HttpGrid, messages: Sequence[Message], timeout: float
) -> dict[int, RecordDict | Error]:
    """Flower misses a node that dies and is back between two polls, and waits out the timeout."""
    began = _activations(grid)
    pushed = set(grid.push_messages(messages))
    waiting = [message for message in messages if message.metadata.message_id in pushed]
    start, replies = time.monotonic(), dict[int, RecordDict | Error]()
    while waiting and (now := time.monotonic()) < start + timeout:
        restarted = {node for node, at in _activations(grid).items() if at != began.get(node, at)}
        replies |= _by_node(waiting, grid.pull_messages([m.metadata.message_id for m in waiting]))
        for node in restarted & {message.metadata.dst_node_id for message in waiting}:
            replies.setdefault(node, Error(ErrorCode.NODE_UNAVAILABLE, "it restarted"))
        before, waiting = (
            len(waiting),
            [m for m in waiting if m.metadata.dst_node_id not in replies],
        )
        if len(waiting) == before:  # our own server has held the pull, and so has paused already
            pause = min(PULL_SECONDS, PULL_SHARE * max(1, now - start))
            time.sleep(max(0, now + pause - time.monotonic()))
    return replies


def _activations(grid: HttpGrid) -> dict[int, str]:
    return {node.node_id: node.last_activated_at for node in grid.get_nodes()}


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
