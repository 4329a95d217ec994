"""The calls that carry a round, answered by Flower's handlers without its layers of middleware.

A pull that would come back empty is held until there is something, so nobody has to poll.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from fastapi import HTTPException, Request
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.common.constant import SUPERLINK_NODE_ID as SERVER
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.runtime_pb2 import AcquireTaskResponse
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.auth.typing import AccountInfo
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.dependencies.superexec import authenticate_superexec_request
from flwr.supercore.dependencies.task import authenticate_task
from flwr.superlink.servicer.control import control_handlers
from flwr.superlink.servicer.fleet import fleet_handlers as fleet
from flwr.superlink.servicer.runtime import runtime_handlers as runtime
from google.protobuf.message import Message

from undrift.deploy.flower.connecting import CLAIM_RUN
from undrift.deploy.flower.transfers import Transfers

log = logging.getLogger("undrift")

SITE_HOLD_SECONDS, HOLD_SECONDS = 10.0, 1.0
OPERATOR = AccountInfo(flwr_aid=NOOP_FLWR_AID, account_name=NOOP_ACCOUNT_NAME)
OWN_REQUESTS: dict[str, type[Message]] = {CLAIM_RUN: StartRunRequest}

Route = Callable[[Any, Request], Awaitable[Message]]


class Routes:
    """All run on one thread, so none is interleaved with another but where it awaits."""

    def __init__(self, state: InMemoryLinkState) -> None:
        self._state, store = state, state.object_store
        self.is_closing: Callable[[], bool] = lambda: False
        self._events: dict[Hashable, asyncio.Event] = {}
        """By the node that a message would be for, or by the id of an object."""
        self._pulling: dict[int, Request] = {}
        self._transfers = Transfers(state)
        self._claimed: int | None = None

        def plain(handler: Callable[..., Message], *arguments: Any) -> Route:
            async def route(asked: Any, _: Request) -> Message:
                return handler(asked, state, *arguments)

            return route

        def of_task(handler: Callable[..., Message]) -> Route:
            return lambda asked, request: plain(handler, self._task(request))(asked, request)

        for_sites = {
            "activate-node": self._activate,
            "deactivate-node": plain(fleet.deactivate_node),
            "send-node-heartbeat": plain(fleet.send_node_heartbeat),
            "pull-messages": self._pull_instruction,
            "push-messages": self._push_reply,
            "pull-object": self._when_available(plain(fleet.pull_object)),
            "push-object": self._push_object,
            "confirm-message-received": plain(fleet.confirm_message_received, store),
            "get-run": plain(fleet.get_run),
            "get-fab": plain(fleet.get_fab),
        }
        for_runs = {
            "acquire-task": self._acquire_task,
            "get-nodes": of_task(runtime.get_nodes),
            "push-messages": self._push_instructions,
            "pull-messages": self._pull_replies,
            "pull-object": of_task(runtime.pull_object),
            "push-object": self._notifying(of_task(runtime.push_object)),
            "confirm-message-received": of_task(runtime.confirm_message_received),
        }
        self.for_sites: dict[str, Route] = {f"/v1/fleet/{k}": v for k, v in for_sites.items()}
        self.for_operator: dict[str, Route] = {f"/v1/runtime/{k}": v for k, v in for_runs.items()}
        self.for_operator[CLAIM_RUN] = self._claim_run

    async def _activate(self, asked: Any, _: Request) -> Message:
        """A node that was killed takes its place again at once, and not after a minute."""
        node = self._state.get_node_id_by_public_key(asked.public_key)
        if node:
            if not asked.heartbeat_interval >= HEARTBEAT_MIN_INTERVAL:  # as in `deploy check`
                raise HTTPException(400)
            self._disconnect(node)
            log.info("%s has connected", self._state.get_node_info(node_ids=[node])[0].name)
        return fleet.activate_node(asked, self._state)

    def _disconnect(self, node: int) -> None:
        self._state.deactivate_node(node)
        self._pulling.pop(node, None)
        self._transfers.abandon_uploads(node)
        self._notify(SERVER)

    async def _pull_instruction(self, asked: Any, request: Request) -> Message:
        node, state = asked.node.node_id, self._state
        self._pulling[node] = request
        deadline = time.monotonic() + SITE_HOLD_SECONDS
        while not (work := fleet.pull_messages(asked, state, state.object_store)).messages_list:
            await self._wait_for(node)
            # A message that is handed to a dead connection is lost.
            is_gone = await request.is_disconnected()
            if self._pulling.get(node) is not request or self.is_closing():
                break
            if is_gone:
                self._disconnect(node)
            if is_gone or time.monotonic() > deadline:
                break
        return work

    async def _push_reply(self, asked: Any, _: Request) -> Message:
        """Flower would also take a message in another node's name, or in the server's."""
        if not len(asked.messages_list) == len(asked.message_object_trees) == 1:
            raise HTTPException(400)
        reply, [tree] = asked.messages_list[0].metadata, asked.message_object_trees
        if reply.src_node_id != asked.node.node_id or tree.object_id != reply.message_id:
            raise HTTPException(401)
        taken = fleet.push_messages(asked, self._state)
        self._transfers.begin_reply(reply, tree, taken.session_id)
        return taken

    async def _push_object(self, asked: Any, _: Request) -> Message:
        self._transfers.prolong(asked.session_id)
        stored = fleet.push_object(asked, self._state)
        if self._transfers.is_now_whole(asked.session_id):
            self._notify(SERVER)
        return stored

    async def _push_instructions(self, asked: Any, request: Request) -> Message:
        pushed = runtime.push_messages(asked, self._state, self._task(request))
        self._transfers.begin(message.metadata for message in asked.messages_list)
        for message in asked.messages_list:
            self._notify(message.metadata.dst_node_id)
        return pushed

    async def _pull_replies(self, asked: Any, request: Request) -> Message:
        replies = self._transfers.take(asked.message_ids, self._task(request).run_id)
        if replies.messages_list:
            return replies
        await self._wait_for(SERVER)
        return self._transfers.take(asked.message_ids, self._task(request).run_id)

    def _when_available(self, pull: Route) -> Route:
        async def route(asked: Any, request: Request) -> Message:
            deadline = time.monotonic() + SITE_HOLD_SECONDS
            while True:
                found: Any = await pull(asked, request)
                is_late = self.is_closing() or time.monotonic() > deadline
                if found.object_available or not found.object_found or is_late:
                    self._notify(asked.object_id)
                    return found
                await self._wait_for(asked.object_id)

        return route

    def _notifying(self, push: Route) -> Route:
        def route(asked: Any, request: Request) -> Awaitable[Message]:
            self._notify(asked.object_id)
            return push(asked, request)

        return route

    async def _claim_run(self, asked: Any, _: Request) -> Message:
        """Start a run whose ServerApp is the caller, before Flower can start a process for it."""
        state = self._state
        if self._claimed:  # whose caller may have been killed, and left messages behind
            state.stop_run(self._claimed)
            state.cleanup_run(self._claimed)
        self._claimed = control_handlers.start_run(asked, OPERATOR, state, None).run_id
        [task] = state.get_tasks(run_ids=[self._claimed])
        token = state.claim_task(task.task_id)
        state.activate_task(task.task_id)
        return AcquireTaskResponse(task=task, token=token or "")

    async def _acquire_task(self, asked: Any, request: Request) -> Message:
        """Only our own SuperExec, which starts the ServerApp of `flwr run`, has the secret."""
        authenticate_superexec_request(request, self._state, "/flwr.proto.Runtime/AcquireTask")
        return runtime.acquire_task(asked, self._state)

    def _task(self, request: Request) -> Task:
        return authenticate_task(request, request.headers.get(TASK_TOKEN_HEADER), self._state)

    def _notify(self, subject: Hashable) -> None:
        """Those who wait go on once the present route has returned."""
        if event := self._events.pop(subject, None):
            event.set()

    async def _wait_for(self, subject: Hashable) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                await self._events.setdefault(subject, asyncio.Event()).wait()
