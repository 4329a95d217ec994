"""A whole deployment on loopback, started by its own scripts."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from task.loading.cache import cache_folder
from undrift.deploy import scripts
from undrift.deploy.flower.registry import register_sites
from undrift.deploy.folder import Deployment
from undrift.deploy.server.training import train
from undrift.engines import flower_tools
from undrift.engines.processes import supervised
from undrift.engines.submission import scratch_folder

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Rehearsal:
    """Starts a deployment's parts on free loopback ports. Their logs go to `scratch`."""

    deployment: Deployment
    scratch: Path
    port: int
    """The control port."""
    _sites_port: int = field(default_factory=flower_tools.free_port)

    @property
    def sites_port(self) -> int:
        return self.port if self.deployment.is_open else self._sites_port

    @property
    def env(self) -> dict[str, str]:
        env = flower_tools.flower_environment(self.scratch / "flwr")
        return env | {"UNDRIFT_CACHE": str(cache_folder())}

    @contextlib.contextmanager
    def server(self) -> Iterator[Process]:
        command = [str(self.deployment.server / "start.sh"), "--host", "127.0.0.1"]
        command += ["--port", str(self.sites_port)]
        if not self.deployment.is_open:
            command += ["--control-port", str(self.port)]
        where = self.deployment.connection(self.port)
        with flower_tools.superlink(command, self.port, where, self.scratch, self.env) as superlink:
            register_sites(self.deployment, self.port)
            yield superlink

    def site(self, client: int) -> contextlib.AbstractContextManager[Process]:
        script = self.deployment.site(client) / "start.sh"
        command = [str(script), "--superlink", f"127.0.0.1:{self.sites_port}"]
        if scripts.NODE_COMMAND not in script.read_text(encoding="utf-8"):
            command += ["--port", str(flower_tools.free_port())]
        return supervised(command, self.scratch / "flower.log", self.env)


def sites_here(deployment: Deployment) -> list[int]:
    """Return the sites that can be rehearsed: one that made its own key cannot."""
    clients = [c for c in deployment.clients() if (deployment.site(c) / "node.key").exists()]
    if not clients:
        raise BadInputError(f"{deployment.path} holds no site with a private key to rehearse with")
    for client in clients if deployment.is_guarded else ():
        SiteConfig.read(deployment.site(client))
    return clients


@contextlib.contextmanager
def brought_up(deployment: Deployment) -> Iterator[tuple[Rehearsal, list[Process]]]:
    clients = sites_here(deployment)
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        rehearsal = Rehearsal(deployment, Path(scratch), flower_tools.free_port())
        processes = [running.enter_context(rehearsal.server())]
        processes += [running.enter_context(rehearsal.site(client)) for client in clients]
        yield rehearsal, processes


def rehearse(deployment: Deployment, config: Config) -> dict[str, Any]:
    clients = sites_here(deployment)
    if config.clients not in (None, len(clients)) and not config.resume:
        raise BadInputError(
            f"clients={config.clients}, but there are {len(clients)} sites to rehearse"
        )
    config = config.model_copy(update={"clients": config.clients or len(clients)})
    with brought_up(deployment) as (rehearsal, processes):
        wanted = None if deployment.is_open else clients
        try:
            return train(deployment, rehearsal.port, config, wanted, processes)
        except RunFailedError as error:
            if any(process.poll() is not None for process in processes):
                error.add_note(
                    f"its log ends:\n{flower_tools.last_lines(rehearsal.scratch / 'flower.log')}"
                )
            raise
