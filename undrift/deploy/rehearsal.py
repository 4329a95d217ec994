"""A whole deployment on loopback, started by its own scripts."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import BadInputError
from conf.schema import Config
from strategies.base.lookup import find_strategy
from task.data.cache import cache_folder
from undrift.deploy.folder import Deployment
from undrift.deploy.registry import register_sites
from undrift.engines import flower_tools
from undrift.engines.processes import supervised
from undrift.engines.submission import scratch_folder, submit, summarised

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Rehearsal:
    """Starts a deployment's parts on free loopback ports. Their logs go to `scratch`."""

    deployment: Deployment
    scratch: Path
    port: int

    @property
    def env(self) -> dict[str, str]:
        env = flower_tools.flower_environment(self.scratch / "flwr")
        return env | {"UNDRIFT_CACHE": str(cache_folder())}

    @contextlib.contextmanager
    def server(self) -> Iterator[Process]:
        command = [str(self.deployment.server / "start.sh"), "--host", "127.0.0.1"]
        where = self.deployment.connection(self.port)
        with flower_tools.superlink(command, self.port, where, self.scratch, self.env) as superlink:
            register_sites(self.deployment, self.port)
            yield superlink

    def site(self, client: int) -> contextlib.AbstractContextManager[Process]:
        command = [str(self.deployment.site(client) / "start.sh")]
        command += [
            "--superlink",
            f"127.0.0.1:{self.port}",
            "--port",
            str(flower_tools.free_port()),
        ]
        return supervised(command, self.scratch / "flower.log", self.env)


def sites_here(deployment: Deployment) -> list[int]:
    """Return the sites that can be rehearsed: one that made its own key cannot."""
    clients = [c for c in deployment.keys() if (deployment.site(c) / "node.key").exists()]  # noqa: SIM118
    if not clients:
        raise BadInputError(f"{deployment.path} holds no site with a private key to rehearse with")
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
    find_strategy(config)
    sites = len(sites_here(deployment))
    if config.clients not in (None, sites) and not config.resume:
        raise BadInputError(f"clients={config.clients}, but there are {sites} sites to rehearse")
    with summarised(config) as folder:
        if not config.resume:
            folder.refuse_if_taken()
        job = config.model_copy(
            update={"out": str(folder.path), "clients": config.clients or sites}
        )
        with brought_up(deployment) as (rehearsal, processes):
            submit(job, rehearsal.scratch, rehearsal.env, processes)
    return folder.summary() or {}
