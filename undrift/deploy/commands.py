"""The subcommands of `undrift deploy`."""

import contextlib
import shlex
import time
from argparse import Namespace

from conf.errors import BadInputError, RunFailedError
from undrift.deploy.folder import Deployment
from undrift.deploy.registry import register_sites
from undrift.engines.flower_tools import is_listening, last_lines, wait_for_port

REHEARSAL = ["rounds=2"]


def init(arguments: Namespace) -> None:
    try:
        deployment = Deployment.create(
            arguments.dir, arguments.host, arguments.port, arguments.sites
        )
    except OSError as error:
        raise BadInputError(f"cannot write {arguments.dir}: {error.strerror}") from None
    folder = shlex.quote(str(arguments.dir))
    print(
        f"Wrote {deployment.path}: {arguments.sites} sites that connect to "
        f"{deployment.host}:{deployment.port}.\n\n"
        f"Rehearse here:   undrift deploy local {folder}\n"
        f"On the server:   {folder}/server/start.sh\n"
        f"On each site:    site-N/start.sh, after naming its data in site-N/node.toml\n"
        f"Train:           {deployment.run_command(deployment.path / 'flwr')}\n\n"
        f"Whoever reaches port {deployment.port} can run code on every site. Keep it private."
    )


def add(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    client = deployment.add_site(arguments.public_key)
    missing = ", and needs the site's own node.key" if arguments.public_key else ""
    print(f"Site {client}'s folder is {deployment.site(client)}{missing}.")
    _apply(deployment)


def revoke(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    deployment.revoke_site(arguments.site)
    print(f"Site {arguments.site}'s key is revoked.")
    _apply(deployment)


def register(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    if not wait_for_port(deployment.port):
        raise RunFailedError(f"no SuperLink is on port {deployment.port}; run server/start.sh")
    register_sites(deployment, deployment.port)
    # Under systemd only server/ is writable, and an operator's own call refreshes these.
    with contextlib.suppress(OSError):
        deployment.write_flower_files()
    print(f"The SuperLink accepts sites {list(deployment.keys())}.")


def local(arguments: Namespace) -> None:
    from conf.overrides import parse
    from server_app.observers.console import describe_summary
    from server_app.startup.resuming import config_for
    from undrift.deploy.rehearsal import brought_up, rehearse

    deployment = Deployment.open(arguments.dir)
    if not arguments.serve:
        config = config_for(parse(arguments.overrides or REHEARSAL)[0] | {"engine": "flower"})
        print(describe_summary(rehearse(deployment, config)))
        return
    if arguments.overrides:
        raise BadInputError("--serve takes no settings; give them to `flwr run`")
    with contextlib.suppress(KeyboardInterrupt), brought_up(deployment) as (rehearsal, processes):
        command = deployment.run_command(rehearsal.scratch / "flwr")
        print(f"Up until Ctrl-C. To train:\n{command}", flush=True)
        while all(process.poll() is None for process in processes):
            time.sleep(0.5)
        raise RunFailedError(f"Flower stopped:\n{last_lines(rehearsal.scratch / 'flower.log')}")


def _apply(deployment: Deployment) -> None:
    deployment.write_flower_files()
    if is_listening(deployment.port):
        register_sites(deployment, deployment.port)
        print("The running SuperLink has been told.")
    else:
        print(
            "No SuperLink is running on this machine. This takes effect when server/start.sh runs."
        )
