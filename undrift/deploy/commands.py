"""The subcommands of `undrift deploy` that write a federation's files and manage its keys."""

import contextlib
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from conf.errors import BadInputError, RunFailedError
from undrift.deploy.flower.registry import register_sites
from undrift.deploy.folder import Deployment, is_site, names_in
from undrift.engines.flower_tools import is_listening, wait_for_port


def init(arguments: Namespace) -> None:
    given = arguments.sites.strip()
    sites = int(given) if re.fullmatch(r"[-+]?\d{1,9}", given) else names_in(given)
    with _writing(arguments.dir):
        deployment = Deployment.create(
            arguments.dir, arguments.host, arguments.port, sites, arguments.control_port
        )
    folder, count = shlex.quote(str(arguments.dir)), len(deployment.clients())
    site = "site-NAME" if deployment.is_guarded else "site-N"
    print(
        f"Wrote {deployment.path}: {count} sites that connect to {deployment.address}.\n\n"
        f"Rehearse here:   undrift deploy local {folder}\n"
        f"On the server:   {folder}/server/start.sh\n"
        f"On each site:    {site}/start.sh, after naming its data in {site}/node.toml\n"
        f"Train:           undrift deploy run {folder} KEY=VALUE..."
    )
    if not deployment.is_guarded:
        print(
            "\nWarning: these sites trust the server. They run any code that it sends. For sites "
            f"under a policy, name them (--sites A,B,C), or: undrift deploy upgrade {folder}"
        )


def add(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    with _writing(arguments.dir):
        client = deployment.add_site(arguments.public_key, arguments.name)
    missing = ", and needs the site's own node.key" if arguments.public_key else ""
    print(f"Site {deployment.name(client)}'s folder is {deployment.site(client)}{missing}.")
    _apply(deployment)


def revoke(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    with _writing(arguments.dir):
        deployment.revoke_site(deployment.find(arguments.site))
    print(f"Site {arguments.site}'s key is revoked.")
    _apply(deployment)


def register(arguments: Namespace) -> None:
    deployment = Deployment.open(arguments.dir)
    if not wait_for_port(port := deployment.control_port):
        raise RunFailedError(f"no SuperLink is on port {port}; run server/start.sh")
    register_sites(deployment, port)
    # Under systemd only server/ is writable, and an operator's own call refreshes these.
    with contextlib.suppress(OSError):
        deployment.write_flower_files()
    print(f"{deployment.accepted}.")


def upgrade(arguments: Namespace) -> None:
    from undrift.deploy.upgrade import upgrade_federation, upgrade_site

    with _writing(arguments.dir):
        if is_site(arguments.dir):
            upgrade_site(arguments.dir)
            print(f"Upgraded {arguments.dir}. Set the policy in its node.toml, and restart it.")
            return
        elsewhere = upgrade_federation(Deployment.open(arguments.dir))
    print(
        f"Upgraded {arguments.dir}, with its keys. Restart the server. A site that runs on another "
        "machine trusts the server until it runs `undrift deploy upgrade SITE_DIR` there."
    )
    if elsewhere:
        print(f"Not here, and so not upgraded: {', '.join(folder.name for folder in elsewhere)}")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(f"cannot write {folder}: {error.strerror}") from None


def _apply(deployment: Deployment) -> None:
    with _writing(deployment.path):
        deployment.save()
    if is_listening(deployment.control_port):
        register_sites(deployment, deployment.control_port)
        print("The running SuperLink has been told.")
    else:
        print(
            "No SuperLink is running on this machine. This takes effect when server/start.sh runs."
        )
