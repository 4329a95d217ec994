"""Flower's grid for a ServerApp that runs in this very process, as `deploy run`'s does."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from subprocess import Popen

import httpx
from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, SubStatus
from flwr.proto import runtime_pb2 as calls
from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from conf.errors import RunFailedError
from server_app.nodes.discovery import KeyHolder
from undrift.deploy.flower.connecting import CLAIM_RUN, connect, heartbeats
from undrift.deploy.flower.registry import control, nodes_by_client
from undrift.deploy.folder import Deployment


class DeploymentGrid(HttpGrid):
    """It shows a run only the `wanted` sites, or with None every node."""

    def __init__(
        self,
        deployment: Deployment,
        port: int,
        fab: bytes,
        wanted: Collection[int] | None,
        needed: Sequence[Popen[bytes]] = (),
    ) -> None:
        self._deployment, self._port, self.is_lost = deployment, port, False
        self._needed = needed
        nodes = nodes_by_client(deployment, port)
        chosen = {n.node_id: c for c, n in nodes.items() if wanted is None or c in wanted}
        self._shown = None if wanted is None else chosen.keys()
        self.key_holders = {
            node: KeyHolder(client, deployment.names.get(client, ""))
            for node, client in chosen.items()
            if deployment.is_guarded
        }
        bundle = Fab(hash_str=hashlib.sha256(fab).hexdigest(), content=fab)
        with control(deployment, port) as client:
            taken = client._unary_unary(
                path=CLAIM_RUN,
                rpc_method=CLAIM_RUN,
                request=StartRunRequest(fab=bundle),
                response_type=calls.AcquireTaskResponse,
            )
        super().__init__(token=taken.token)
        self.set_run(Run.create_empty(taken.task.run_id))
        interceptors = [RuntimeTokenHttpInterceptor(token=taken.token), self]
        self._client = connect(
            RuntimeHttpClient,
            f"127.0.0.1:{port}",
            deployment.server / "ca.crt",
            interceptors,  # type: ignore[arg-type]
        )
        TaskIdentity.run_id, TaskIdentity.task_id = taken.task.run_id, taken.task.task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep the run alive at the SuperLink, and tell it how the run ended."""
        link, end = self._runtime_client, SubStatus.STOPPED
        try:
            with heartbeats(lambda: link.SendTaskHeartbeat(calls.SendTaskHeartbeatRequest())):
                yield
            end = SubStatus.COMPLETED
        except Exception:
            end = SubStatus.FAILED
            raise
        finally:
            was_lost = self.is_lost
            with contextlib.suppress(RunFailedError, httpx.HTTPError):
                link.PushTaskOutput(calls.PushTaskOutputRequest(sub_status=end))
            self.is_lost = was_lost
            self.close()

    def was_stopped(self) -> bool:
        """Whether the run was lost to `flwr stop`, and not with the server."""
        with contextlib.suppress(RunFailedError), control(self._deployment, self._port) as client:
            run = client.ListRuns(ListRunsRequest()).run_dict.get(self.run.run_id)
            return run is not None and run.status.sub_status == SubStatus.STOPPED
        return False

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        with contextlib.suppress(httpx.TransportError):
            if (response := call_next(context)).status_code not in (401, 403):
                return response
        self.is_lost = True
        raise RunFailedError("the connection to the server was lost")

    def get_nodes(self) -> Iterable[NodeInfo]:
        if any(process.poll() is not None for process in self._needed):
            raise RunFailedError("a part of the federation has stopped")
        return [n for n in super().get_nodes() if self._shown is None or n.node_id in self._shown]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        try:
            return super().pull_messages(message_ids)
        except RunFailedError:
            raise
        except Exception as error:  # Flower's decoder raises what it will
            raise RunFailedError(
                f"a site's reply cannot be decoded ({type(error).__name__})"
            ) from None
