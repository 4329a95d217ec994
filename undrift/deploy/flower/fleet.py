"""A site's connection to the SuperLink's Fleet API. It never asks for an app bundle."""

import contextlib
import email.utils
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import httpx
from flwr.app import Message, MessageType, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as calls
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as requests
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from client_app.site.masking import read_node_key
from client_app.site.site_config import AUTHORITY
from conf.validation import printable
from undrift.deploy.flower.connecting import connect, heartbeats

HEARTBEAT_SECONDS = 15
"""What we promise. The server counts a site as gone after twice that."""
FIRST_BACKOFF_SECONDS = 0.05
EXPIRED = (ObjectPullError, ObjectPushError)
"""Raised when the server drops a message that is on its way, as it does at the deadline."""


class FleetConnection:
    def __init__(self, folder: Path, address: str) -> None:
        key = read_node_key(folder)
        self._key = public_key_to_bytes(key.public_key())
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        self._fleet = connect(FleetHttpClient, address, folder / AUTHORITY, [signing])
        self._node = Node()

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        fleet = self._fleet
        self._node = node = Node(node_id=self._activate(HEARTBEAT_SECONDS))
        beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_SECONDS)
        try:
            with heartbeats(functools.partial(fleet.SendNodeHeartbeat, beat)):
                yield self
        finally:
            with contextlib.suppress(httpx.HTTPError, ValueError):
                fleet.DeactivateNode(calls.DeactivateNodeRequest(node_id=node.node_id))

    def try_key(self) -> None:
        """Raise unless the server would let us in. This leaves a running node connected."""
        try:
            self._activate(0)  # Flower refuses the interval, but only once it has found the key
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.BAD_REQUEST:
                raise

    def receive(self) -> Message | None:
        fleet, node = self._fleet, self._node
        pulled = fleet.PullMessages(calls.PullMessagesRequest(node=node))
        if not pulled.messages_list:
            return None
        run, tree = pulled.messages_list[0].metadata.run_id, pulled.message_object_trees[0]

        def confirm(name: str) -> None:
            fleet.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(node=node, run_id=run, message_object_id=name)
            )

        message = pull_and_inflate_object_from_tree(
            tree,
            requests.make_pull_object_fn_protobuf(fleet.PullObject, node, run),
            confirm,
            return_type=Message,
            initial_backoff=FIRST_BACKOFF_SECONDS,
        )
        vars(message.metadata)["_message_id"] = tree.object_id  # as Flower's own nodes do
        return message

    def send(self, reply: Message) -> None:
        with objects.no_object_id_recompute():
            vars(reply.metadata)["_message_id"] = reply.object_id
            parts, tree = objects.get_all_nested_objects(reply), objects.get_object_tree(reply)
            header = message_to_proto(remove_content_from_message(reply))
            taken = self._fleet.PushMessages(
                calls.PushMessagesRequest(
                    node=self._node, messages_list=[header], message_object_trees=[tree]
                )
            )
            push = requests.make_push_object_fn_protobuf(
                self._fleet.PushObject, self._node, reply.metadata.run_id, taken.session_id
            )
            # In order, so the message itself comes last, and shows that all of it is there.
            for name in filter({*taken.objects_to_push}.__contains__, parts):
                push(name, parts[name].deflate())

    def _activate(self, interval: float) -> int:
        asked = calls.ActivateNodeRequest(public_key=self._key, heartbeat_interval=interval)
        return int(self._fleet.ActivateNode(asked).node_id)


def unsent_query(content: RecordDict) -> Message:
    """Return a message such as a server would send, outside any run."""
    return make_message(Metadata(0, "", 0, 0, "", "", 0, 1, MessageType.QUERY), content)


def explain(error: Exception) -> str:
    """Return what went wrong with the connection, and what to do about it."""
    if isinstance(error, httpx.HTTPStatusError):
        if problem := _clock_problem(error.response):
            return problem
        if error.response.status_code in (401, 412):
            return "the server does not accept this site's key"
        return f"the server answers with the HTTP status {error.response.status_code}"
    text = printable(str(error))[:200] or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return f"the server's certificate is not for this address, or not from {AUTHORITY}: {text}"
    if isinstance(error, httpx.TransportError):
        return f"the server cannot be reached: {text}"
    return f"a message did not get through: {text}"


def _clock_problem(response: httpx.Response) -> str | None:
    """Flower refuses a signature whose time is not near its own."""
    with contextlib.suppress(KeyError, ValueError):
        lead = time.time() - email.utils.parsedate_to_datetime(response.headers["date"]).timestamp()
        if not -TIMESTAMP_TOLERANCE < lead < SYSTEM_TIME_TOLERANCE:
            side = "ahead of" if lead > 0 else "behind"
            return f"this machine's clock is {abs(lead):.0f} s {side} the server's; set it right"
    return None
