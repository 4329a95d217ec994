"""What stands before Flower's web app. On the sites' port it admits only a node with a key.

It decides by the socket that a request came to, since a proxy would make every peer look local.
"""

import base64
import contextlib
import functools

from fastapi import FastAPI, HTTPException, Request, Response
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from undrift.deploy.flower.routes import OWN_REQUESTS, Route, Routes

UNAUTHENTICATED_BYTES = 4096
"""No more of a request is read before its signature is checked."""
MAX_BYTES = 2**31


class Gateway:
    def __init__(self, flower: FastAPI, control_port: int) -> None:
        self._flower, self._control_port = flower, control_port
        self.state: LinkState = flower.state.linkstate_factory.state()
        self.routes = Routes(self.state)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._flower(scope, receive, send)
        is_control = scope["server"][1] == self._control_port
        routes = self.routes.for_operator if is_control else self.routes.for_sites
        route = routes.get(scope["path"]) if scope.get("method") == "POST" else None
        if route:
            request = Request({**scope, "app": self._flower}, receive)
            answer = functools.partial(self._answer, route, not is_control)
            return await (await http_error_translator(request, answer))(scope, receive, send)
        return await (self._flower if is_control else Response(status_code=404))(
            scope, receive, send
        )

    async def _answer(self, route: Route, is_site: bool, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > MAX_BYTES:
            raise HTTPException(413 if size else 411)
        if is_site and int(size) > UNAUTHENTICATED_BYTES:
            self._authenticate_early(request)
        path = request.scope["path"]
        kind = OWN_REQUESTS.get(path) or PROTOBUF_REQUEST_TYPES["POST", path]
        try:
            request.state.protobuf_request = asked = kind.FromString(await request.body())
        except (DecodeError, ClientDisconnect):
            raise HTTPException(400) from None
        if is_site:
            authenticate_node(request)
        reply = await route(asked, request)
        return Response(reply.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    def _authenticate_early(self, request: Request) -> None:
        """Flower checks a signature only once it has read the whole request."""
        key = b""
        with contextlib.suppress(ValueError):
            key = base64.b64decode(request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        if self.state.get_node_id_by_public_key(key) is None:
            raise HTTPException(401)
        request.state.protobuf_request = ActivateNodeRequest(public_key=key)
        authenticate_node(request)
