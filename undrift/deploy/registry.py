"""Make a running SuperLink accept exactly the deployment's keys."""

import contextlib
import io

import click
import httpx
from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.supercore.constant import NodeStatus
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from conf.errors import RunFailedError
from undrift.deploy.folder import Deployment


def register_sites(deployment: Deployment, port: int) -> None:
    """Uses the client behind `flwr supernode`, since that command cannot list a node's key."""
    keys = {public_key_to_bytes(key): client for client, key in deployment.keys().items()}
    where = deployment.connection(port)
    connection = SuperLinkConnection(
        "undrift", str(where["address"]), str(where["root-certificates"])
    )
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Flower announces the connection
            control = init_http_client_from_connection(connection)
        with contextlib.closing(control):
            for node in control.ListNodes(ListNodesRequest()).nodes_info:
                is_registered = node.status != NodeStatus.UNREGISTERED
                if is_registered and keys.pop(node.public_key, None) is None:
                    control.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
            for key, client in keys.items():
                control.RegisterNode(RegisterNodeRequest(public_key=key, name=f"site-{client}"))
    except (httpx.HTTPError, click.ClickException) as error:
        raise RunFailedError(
            f"the SuperLink at {where['address']} did not take the site keys: {error}"
        ) from None
