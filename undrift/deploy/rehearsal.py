"""A whole deployment on loopback, started by its own scripts."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from conf.validation import listed
from task.mapped import cache_folder
from undrift.deploy.folder import Deployment
from undrift.deploy.server.training import train
from undrift.engines import flower_tools
from undrift.engines.processes import supervised
from undrift.engines.submission import scratch_folder

SPEND_BUDGET = "--spend-budget"

Process = subprocess.Popen[bytes]


class Rehearsal:
    """Starts a deployment's parts on free loopback ports. Their logs go to `scratch`."""

    def __init__(self, deployment: Deployment, scratch: Path) -> None:
        port, control_port = flower_tools.free_port(), flower_tools.free_port()
        self.deployment = replace(
            deployment, host="127.0.0.1", port=port, control_port=control_port
        )
        """The same folder, at those ports."""
        self.scratch = scratch
        self.env = flower_tools.flower_environment(scratch / "flwr")
        self.env["UNDRIFT_CACHE"] = str(cache_folder())

    def server(self) -> contextlib.AbstractContextManager[Process]:
        own = self.deployment
        command = [str(own.server / "start.sh"), "--host", own.host, "--port", str(own.port)]
        command += ["--control-port", str(own.control_port)]
        own.write_flower_home(self.scratch / "flwr")
        return flower_tools.superlink(
            command, own.control_port, own.connection, self.scratch, self.env
        )

    def site(self, client: int) -> contextlib.AbstractContextManager[Process]:
        script = self.deployment.site(client) / "start.sh"
        command = [str(script), "--superlink", self.deployment.address]
        return supervised(command, self.scratch / "flower.log", self.env)


def sites_here(deployment: Deployment) -> dict[int, SiteConfig]:
    """Return the sites that can be rehearsed: one that made its own key cannot."""
    clients = [c for c in deployment.clients() if (deployment.site(c) / "node.key").exists()]
    if not clients:
        raise BadInputError(f"{deployment.path} holds no site with a private key to rehearse with")
    return {client: SiteConfig.read(deployment.site(client)) for client in clients}


def refuse_spending(deployment: Deployment, config: Config | None) -> None:
    """A rehearsal has the real sites, so what it releases must go in their real ledgers.

    With no `config`, any run may follow.
    """
    if config and not config.egress.has_ledger:
        return
    charged = [
        deployment.name(client)
        for client, own in sites_here(deployment).items()
        if own.policy.max_epsilon or (config and own.data)
    ]
    if charged:
        raise BadInputError(
            f"this would spend the lifetime privacy budget of the sites {listed(charged)}, since "
            "a rehearsal uses their real rows. `undrift deploy check SITE_DIR KEY=VALUE...` shows "
            f"how much, and spends nothing. To spend it, add {SPEND_BUDGET}"
        )


@contextlib.contextmanager
def brought_up(deployment: Deployment) -> Iterator[tuple[Rehearsal, list[Process]]]:
    clients = sites_here(deployment)
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        rehearsal = Rehearsal(deployment, Path(scratch))
        processes = [running.enter_context(rehearsal.server())]
        processes += [running.enter_context(rehearsal.site(client)) for client in clients]
        yield rehearsal, processes


def rehearse(deployment: Deployment, config: Config, may_spend: bool = False) -> dict[str, Any]:
    clients = sites_here(deployment).keys()
    if config.clients not in (None, len(clients)) and not config.resume:
        raise BadInputError(
            f"clients={config.clients}, but there are {len(clients)} sites to rehearse"
        )
    if not may_spend:
        refuse_spending(deployment, config)
    config = config.model_copy(update={"clients": config.clients or len(clients)})
    command = ["local", SPEND_BUDGET] if may_spend else ["local"]
    with brought_up(deployment) as (rehearsal, processes):
        try:
            return train(rehearsal.deployment, config, clients, processes, command)
        except RunFailedError as error:
            if any(process.poll() is not None for process in processes):
                error.add_note(
                    f"its log ends:\n{flower_tools.last_lines(rehearsal.scratch / 'flower.log')}"
                )
            raise
