"""Ask a running SuperLink about its nodes and runs, and make it accept exactly our keys."""

import contextlib
from collections.abc import Iterator
from typing import Any

import httpx
from flwr.common.constant import Status
from flwr.proto import control_pb2 as calls
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from conf.errors import RunFailedError
from undrift.deploy.flower.connecting import connect
from undrift.deploy.folder import Deployment


@contextlib.contextmanager
def control(deployment: Deployment) -> Iterator[ControlHttpClient]:
    """Yield the client behind the `flwr` command, which itself cannot list a node's key."""
    port, authority = deployment.control_port, deployment.server / "ca.crt"
    login = {"authorization": f"Bearer {deployment.token()}"}
    try:
        with connect(ControlHttpClient, deployment.control_address, authority, (), login) as client:
            yield client
    except httpx.HTTPError as error:
        raise RunFailedError(
            f"port {port} does not answer as the server of {deployment.path}: "
            + str(error).splitlines()[0]
        ) from None


def register_sites(deployment: Deployment) -> None:
    with control(deployment) as client:
        match_keys(deployment, client)


def match_keys(deployment: Deployment, link: Any) -> None:
    """`link` has the calls of a `ControlHttpClient`."""
    keys = _clients_by_key(deployment)
    for node in _registered(link):
        if keys.pop(node.public_key, None) is None:
            link.UnregisterNode(calls.UnregisterNodeRequest(node_id=node.node_id))
    for key, client in keys.items():
        name = f"site-{deployment.name(client)}"
        link.RegisterNode(calls.RegisterNodeRequest(public_key=key, name=name))


def nodes_by_client(deployment: Deployment) -> dict[int, NodeInfo]:
    with control(deployment) as client:
        keys, nodes = _clients_by_key(deployment), _registered(client)
    return dict(sorted((keys[n.public_key], n) for n in nodes if n.public_key in keys))


def connected_clients(deployment: Deployment) -> list[int]:
    nodes = nodes_by_client(deployment)
    return [client for client, node in nodes.items() if node.status == NodeStatus.ONLINE]


def stop_runs(deployment: Deployment) -> int:
    """Stop whatever Flower is running, and return how many runs that was."""
    with control(deployment) as client:
        runs = client.ListRuns(calls.ListRunsRequest()).run_dict
        going = [number for number, run in runs.items() if run.status.status != Status.FINISHED]
        for number in going:
            client.StopRun(calls.StopRunRequest(run_id=number))
    return len(going)


def _clients_by_key(deployment: Deployment) -> dict[bytes, int]:
    return {public_key_to_bytes(key): client for client, key in deployment.keys().items()}


def _registered(link: Any) -> list[NodeInfo]:
    nodes = link.ListNodes(calls.ListNodesRequest()).nodes_info
    return [node for node in nodes if node.status != NodeStatus.UNREGISTERED]
