"""Flower's grid for a ServerApp that runs in this very process, as `deploy run`'s does."""

import contextlib
import hashlib
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from subprocess import Popen

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_disk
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
from server_app.startup.agreements import Agreements
from undrift.deploy.flower.connecting import CLAIM_RUN, connect, heartbeats
from undrift.deploy.flower.registry import control, nodes_by_client
from undrift.deploy.folder import Deployment
from undrift.engines.flower_tools import write_app


class DeploymentGrid(HttpGrid):
    """It shows a run only the `wanted` sites, or with None every node."""

    needs_everyone = False
    agreements: Agreements
    """A study sets these two."""

    def __init__(
        self,
        deployment: Deployment,
        wanted: Collection[int] | None = None,
        needed: Sequence[Popen[bytes]] = (),
    ) -> None:
        self._deployment, self._needed, self.is_lost = deployment, needed, False
        self._nodes = nodes_by_client(deployment)
        self.show(wanted)
        with control(deployment) as client:
            taken = client._unary_unary(
                path=CLAIM_RUN,
                rpc_method=CLAIM_RUN,
                request=StartRunRequest(fab=_bundle()),
                response_type=calls.AcquireTaskResponse,
            )
        super().__init__(token=taken.token)
        self.set_run(Run.create_empty(taken.task.run_id))
        interceptors = [RuntimeTokenHttpInterceptor(token=taken.token), self]
        self._client = connect(
            RuntimeHttpClient,
            deployment.control_address,
            deployment.server / "ca.crt",
            interceptors,  # type: ignore[arg-type]
        )
        TaskIdentity.run_id, TaskIdentity.task_id = taken.task.run_id, taken.task.task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def show(self, wanted: Collection[int] | None) -> None:
        self.key_holders = {
            node.node_id: KeyHolder(client, self._deployment.names.get(client, ""))
            for client, node in self._nodes.items()
            if wanted is None or client in wanted
        }
        self._shown = None if wanted is None else self.key_holders.keys()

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
        with contextlib.suppress(RunFailedError), control(self._deployment) as client:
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


def _bundle() -> Fab:
    """Return the app that a stock node fetches. It holds no code."""
    with tempfile.TemporaryDirectory() as scratch:
        write_app(app := Path(scratch, "app"), {})
        content = build_fab_from_disk(app)
    return Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
