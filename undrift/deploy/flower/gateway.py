"""What stands before Flower's web app: sites need a key, and the control port a token.

It decides by the socket that a request came to, since a proxy would make every peer look local.
"""

import base64
import contextlib
import functools

from fastapi import FastAPI, HTTPException, Request, Response
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from undrift.deploy import credentials
from undrift.deploy.flower.connecting import CLAIM_RUN
from undrift.deploy.flower.routes import OWN_REQUESTS, Route, Routes
from undrift.deploy.folder import Deployment

UNAUTHENTICATED_BYTES = 4096
"""No more of a request is read before its signature is checked."""
MAX_BYTES = 2**31
TASK_CALLS = {
    f"/v1/runtime/{name}"
    for name in ("pull-task-input", "push-task-output", "send-task-heartbeat", "push-logs")
}
"""With those in `Routes`, all that a ServerApp needs. Each checks the task's own token."""


class Gateway:
    def __init__(self, flower: FastAPI, deployment: Deployment) -> None:
        self._flower, self._deployment = flower, deployment
        self.state: InMemoryLinkState = flower.state.linkstate_factory.state()
        self.routes = Routes(self.state)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._flower(scope, receive, send)
        request = Request({**scope, "app": self._flower}, receive)
        is_control = scope["server"][1] == self._deployment.control_port
        routes = self.routes.for_operator if is_control else self.routes.for_sites
        route = routes.get(scope["path"]) if request.method == "POST" else None
        app: ASGIApp = self._flower if is_control else Response(status_code=404)
        if is_control and not self._is_admitted(request):
            app = Response(f"This needs the federation's {credentials.TOKEN}", 401)
        elif route:
            answer = functools.partial(self._answer, route, not is_control)
            app = await http_error_translator(request, answer)
        return await app(scope, receive, send)

    def _is_admitted(self, request: Request) -> bool:
        path = request.scope["path"]
        if path in TASK_CALLS or (path in self.routes.for_operator and path != CLAIM_RUN):
            return True
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        return credentials.is_token(self._deployment.path, given)

    async def _answer(self, route: Route, is_site: bool, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > MAX_BYTES:
            raise HTTPException(413 if size else 411)
        is_large = is_site and int(size) > UNAUTHENTICATED_BYTES
        sender = self._authenticate_early(request) if is_large else None
        path = request.scope["path"]
        kind = OWN_REQUESTS.get(path) or PROTOBUF_REQUEST_TYPES["POST", path]
        try:
            request.state.protobuf_request = asked = kind.FromString(await request.body())
        except (DecodeError, ClientDisconnect):
            raise HTTPException(400) from None
        if is_large:  # whose signature may be too old by now, after a slow upload
            if getattr(getattr(asked, "node", None), "node_id", None) != sender:
                raise HTTPException(401)
        elif is_site:
            authenticate_node(request)
        reply = await route(asked, request)
        return Response(reply.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    def _authenticate_early(self, request: Request) -> int:
        """Return the node that signed. Flower checks that only once it has read the whole body."""
        key = b""
        with contextlib.suppress(ValueError):
            key = base64.b64decode(request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        if (node := self.state.get_node_id_by_public_key(key)) is None:
            raise HTTPException(401)
        request.state.protobuf_request = ActivateNodeRequest(public_key=key)
        authenticate_node(request)
        return node
