"""The subcommands of `undrift deploy` that write a federation's files and manage its keys."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from conf.errors import BadInputError, RunFailedError
from undrift.deploy.folder import Deployment, names_in
from undrift.engines.flower_tools import is_listening, wait_for_port

SITES_SHOWN = 10


def init(directory: Path, sites: str, host: str, port: int, control_port: int | None) -> None:
    given = sites.strip()
    named = int(given) if re.fullmatch(r"[-+]?\d{1,9}", given) else names_in(given)
    with _writing(directory):
        deployment = Deployment.create(directory, host, port, named, control_port)
    folder, clients = shlex.quote(str(directory)), deployment.clients()
    print(f"Wrote {deployment.path}: {len(clients)} sites that connect to {deployment.address}.\n")
    steps = [("Rehearse here:", f"undrift deploy local {folder}")]
    steps.append(("On the server:", shlex.quote(str(directory / "server/start.sh"))))
    for client in clients[:SITES_SHOWN]:
        script = directory / deployment.site(client).name / "start.sh"
        steps.append(("On each site:" if client == 0 else "", shlex.quote(str(script))))
    steps.append(("Train:", f"undrift deploy run {folder}"))
    print("\n".join(f"{title:17}{command}" for title, command in steps))
    print(
        "\nThese train on the built-in digits until a run names its task, and each site its data:"
        "\n`undrift deploy allow SITE_DIR FILE`"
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
    with _writing(directory):
        deployment.write_flower_files()
    if not wait_for_port(port := deployment.control_port):
        raise RunFailedError(f"no SuperLink is on port {port}; run server/start.sh")
    _register_sites(deployment)
    print(f"{deployment.accepted}.")


def _register_sites(deployment: Deployment) -> None:
    # Imported late: `register` must stop a stock server before that has imported Flower.
    from undrift.deploy.flower.registry import register_sites

    register_sites(deployment)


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
        _register_sites(deployment)
        print("The running SuperLink has been told.")
    else:
        print(
            "No SuperLink is running on this machine. This takes effect when server/start.sh runs."
        )
