"""The subcommands of `undrift deploy` that write a federation's files and manage its keys."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from conf.errors import BadInputError, RunFailedError
from undrift.deploy.flower.registry import register_sites
from undrift.deploy.folder import Deployment, is_site, names_in
from undrift.engines.flower_tools import is_listening, wait_for_port


def init(directory: Path, sites: str, host: str, port: int, control_port: int | None) -> None:
    given = sites.strip()
    named = int(given) if re.fullmatch(r"[-+]?\d{1,9}", given) else names_in(given)
    with _writing(directory):
        deployment = Deployment.create(directory, host, port, named, control_port)
    folder, count = shlex.quote(str(directory)), len(deployment.clients())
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


def add(directory: Path, name: str | None, public_key: Path | None) -> None:
    deployment = Deployment.open(directory)
    with _writing(directory):
        client = deployment.add_site(public_key, name)
    missing = ", and needs the site's own node.key" if public_key else ""
    print(f"Site {deployment.name(client)}'s folder is {deployment.site(client)}{missing}.")
    _apply(deployment)


def revoke(directory: Path, site: str) -> None:
    deployment = Deployment.open(directory)
    with _writing(directory):
        deployment.revoke_site(deployment.find(site))
    print(f"Site {site}'s key is revoked.")
    _apply(deployment)


def register(directory: Path) -> None:
    deployment = Deployment.open(directory)
    if not wait_for_port(port := deployment.control_port):
        raise RunFailedError(f"no SuperLink is on port {port}; run server/start.sh")
    register_sites(deployment, port)
    # Under systemd only server/ is writable, and an operator's own call refreshes these.
    with contextlib.suppress(OSError):
        deployment.write_flower_files()
    print(f"{deployment.accepted}.")


def upgrade(directory: Path) -> None:
    from undrift.deploy.migration import upgrade_federation, upgrade_site

    with _writing(directory):
        if is_site(directory):
            upgrade_site(directory)
            print(f"Upgraded {directory}. Set the policy in its node.toml, and restart it.")
            return
        elsewhere = upgrade_federation(Deployment.open(directory))
    print(
        f"Upgraded {directory}, with its keys. Restart the server. A site that runs on another "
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
