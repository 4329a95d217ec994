"""Send one message to each of several nodes, and sort what comes back."""

from collections.abc import Mapping

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid


def exchange(
    grid: Grid, contents: Mapping[int, RecordDict], message_type: str, timeout: float
) -> tuple[dict[int, RecordDict], dict[int, Error]]:
    """Return the answers and the errors by node id. Every node is in one or the other."""
    if not contents:
        return {}, {}
    # The time to live keeps a node that was away from starting on a round that is over.
    messages = [Message(body, node, message_type, ttl=timeout) for node, body in contents.items()]
    replies = list(grid.send_and_receive(messages, timeout=timeout))
    # An error that the SuperLink writes for a node does not carry that node's id.
    nodes = {message.metadata.message_id: message.metadata.dst_node_id for message in messages}
    answers, errors = {}, {}
    for reply in replies:
        node = nodes.get(reply.metadata.reply_to_message_id)
        if node is not None and reply.has_error():
            errors[node] = reply.error
        elif node is not None:
            answers[node] = reply.content
    silence = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, f"no reply within {timeout:g} s")
    return answers, {node: errors.get(node, silence) for node in contents if node not in answers}


def reason(error: Error) -> str:
    """Return the last line, since Flower and Ray put tracebacks before it."""
    return (error.reason or "unknown error").strip().splitlines()[-1][:500]
