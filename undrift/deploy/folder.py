"""A deployment's folder: the server's files, and one folder to hand to each site."""

import contextlib
import csv
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from conf import formats
from conf.errors import BadInputError
from task.files import write_atomically, write_json
from undrift.deploy import credentials, scripts
from undrift.deploy.migration import migrate_server, migrate_site
from undrift.deploy.permissions import PRIVATE_FOLDER
from undrift.engines.flower_tools import write_app, write_connection

log = logging.getLogger("undrift")

DESCRIPTION = "deployment.json"
MAX_SITES, MAX_NAME_BYTES = 1000, 150
LOOPBACK = ("127.0.0.1", "localhost")
_HOST = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")


@dataclass(frozen=True)
class Deployment:
    path: Path
    host: str
    port: int
    control_port: int
    """Where runs are submitted."""
    names: dict[int, str] = field(default_factory=dict)
    """By client, for the sites that have one."""

    @classmethod
    def create(
        cls,
        path: Path,
        host: str,
        port: int,
        sites: int | Sequence[str],
        control_port: int | None = None,
    ) -> Self:
        """Named sites are numbered in the order of their names, as a simulation numbers them."""
        if not _HOST.fullmatch(host):
            raise BadInputError(f"--host {host} should be a host name or an IPv4 address")
        control_port = port_beside(port) if control_port is None else control_port
        for flag, number in (("--port", port), ("--control-port", control_port)):
            if not 0 < number < 2**16:
                raise BadInputError(f"{flag} {number} should lie between 1 and 65535")
        if control_port == port:
            raise BadInputError("--control-port must differ from --port")
        count, names = (sites, []) if isinstance(sites, int) else (len(sites), sorted(sites))
        if not 0 <= count <= MAX_SITES:
            raise BadInputError(f"--sites {count} should lie between 0 and {MAX_SITES}")
        _check_names(names)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadInputError(f"{path} is not empty; choose a new folder")
        deployment = cls(path.resolve(), host, port, control_port)
        hosts = list(dict.fromkeys([host, *LOOPBACK]))
        credentials.write_certificates(path / "ca", deployment.server, hosts)
        deployment._write_server()
        for client in range(count):
            deployment._write_site(client, names[client] if names else None)
        deployment.save()
        return deployment

    @classmethod
    def open(cls, path: Path) -> Self:
        """A folder of an older format is migrated first."""
        try:
            stored = json.loads((path / DESCRIPTION).read_bytes())
            formats.check_format(path, stored, formats.FEDERATION)
            names = {int(client): str(name) for client, name in stored.get("names", {}).items()}
            port = int(stored["port"])
            control_port = int(stored.get("control_port", port_beside(port)))
            deployment = cls(path.resolve(), str(stored["host"]), port, control_port, names)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise BadInputError(
                f"{path} holds no deployment; write one with `undrift deploy init`"
            ) from None
        if stored.get("format_version") != formats.FEDERATION:
            deployment._migrate()
        return deployment

    def _migrate(self) -> None:
        migrate_server(self.server)
        # Under systemd only server/ is writable. The operator's next command does the rest.
        try:
            for folder in filter(is_site, map(self.site, self.clients())):
                migrate_site(folder)
                with contextlib.suppress(PermissionError):  # its own node does so too
                    folder.chmod(PRIVATE_FOLDER)
            self.save()
        except (OSError, BadInputError) as error:
            log.warning("%s is migrated only in part: %s", self.path, error)

    def save(self) -> None:
        """Write all that follows from the list of sites."""
        self.write_flower_files()
        clients = self.clients()
        # A site on this machine may belong to another account, which keeps its own peers.
        for site in (s for s in map(self.site, clients) if os.access(s, os.W_OK)):
            shutil.rmtree(peers := site / "peers", ignore_errors=True)
            peers.mkdir()
            for client in clients:
                shutil.copyfile(self._key(client), peers / f"{self.name(client)}.pub")
        stored = {"format_version": formats.FEDERATION, "host": self.host, "port": self.port}
        stored |= {"control_port": self.control_port, "names": self.names}
        write_json(self.path / DESCRIPTION, stored)

    @property
    def server(self) -> Path:
        return self.path / "server"

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def accepted(self) -> str:
        return f"The SuperLink accepts sites [{', '.join(map(self.name, self.clients()))}]"

    def name(self, client: int) -> str:
        return self.names.get(client, str(client))

    def site(self, client: int) -> Path:
        return self.path / f"site-{self.name(client)}"

    def clients(self) -> list[int]:
        """Return the sites that may connect."""
        return self._numbered("*.pub")

    def keys(self) -> dict[int, EllipticCurvePublicKey]:
        return {client: credentials.read_public_key(self._key(client)) for client in self.clients()}

    def find(self, name: str) -> int:
        names = {self.name(client): client for client in self.clients()}
        if name not in names:
            raise BadInputError(f"there is no site {name}; there are {', '.join(names) or 'none'}")
        return names[name]

    def add_site(self, own_key: Path | None = None, name: str | None = None) -> int:
        """Return the site's id. Ids are never used twice, since state is kept under them.

        With `own_key`, a site that is already there keeps its id and gets that key.
        """
        key = credentials.read_public_key(own_key) if own_key else None
        if key and key in self.keys().values():
            raise BadInputError(f"a site already has the key in {own_key}")
        ever = self._numbered("*.pub") + self._numbered("*.revoked")
        if key and name and name in map(self.name, self.clients()):
            client = self.find(name)
            credentials.discard_key(self.site(client) / "node.key", self.keys()[client])
            credentials.write_public_key(self._key(client), key)
            return client
        if self.names and not name:
            raise BadInputError("this federation's sites are named; give the site a name")
        client = max(ever, default=-1) + 1
        _check_names([*map(self.name, ever), name or str(client)])
        self._write_site(client, name, key)
        return client

    def revoke_site(self, client: int) -> None:
        self._key(client).rename(self._key(client).with_suffix(".revoked"))

    def token(self) -> str:
        """The control token is renewed if it is gone, or others can read it."""
        if token := credentials.read_token(self.path):
            return token
        try:
            return credentials.write_token(self.path)
        except OSError as error:
            raise BadInputError(
                f"this account can neither read {self.path / credentials.TOKEN} nor make a new "
                f"one ({error.strerror}); run the command as that file's owner"
            ) from None

    @property
    def control_address(self) -> str:
        return f"127.0.0.1:{self.control_port}"

    @property
    def connection(self) -> dict[str, str | bool]:
        """How `flwr` reaches the SuperLink from the server's own machine."""
        return {"address": self.control_address, "root-certificates": str(self.server / "ca.crt")}

    def write_flower_files(self) -> None:
        """Write what `flwr run` needs, for the current sites and this folder's current place."""
        write_app(self.path / "app", {"overrides": "", "nodes": len(self.clients())})
        self.write_flower_home(self.path / "flwr")

    def write_flower_home(self, flower_home: Path) -> None:
        from undrift.engines.flower_login import write_login  # a migration cannot wait for Flower

        write_connection(flower_home, self.connection)
        write_login(flower_home, self.control_address, self.token())

    def run_command(self, flower_home: Path) -> str:
        home, app = shlex.quote(str(flower_home)), shlex.quote(str(self.path / "app"))
        overrides = shlex.quote('overrides="strategy=scaffold rounds=5"')
        return f"FLWR_HOME={home} flwr run {app} --stream --run-config {overrides}"

    def _write_server(self) -> None:
        script = scripts.start_script(scripts.SERVER_COMMAND)
        write_atomically(self.server / "start.sh", script, scripts.EXECUTABLE)
        unit = scripts.systemd_unit("Undrift server", "federation/server")
        write_atomically(self.server / "undrift-server.service", unit)

    def _write_site(
        self, client: int, name: str | None, key: EllipticCurvePublicKey | None = None
    ) -> None:
        if name:
            self.names[client] = name
        folder = self.site(client)
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        key = key or credentials.write_node_key(folder / "node.key")
        script = scripts.start_script(scripts.NODE_COMMAND)
        write_atomically(folder / "start.sh", script, scripts.EXECUTABLE)
        write_atomically(folder / "node.toml", scripts.node_config(client, name, self.address))
        unit = scripts.systemd_unit(f"Undrift site {self.name(client)}", folder.name)
        plain = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)  # as systemd wants it
        write_atomically(folder / f"undrift-{plain}.service", unit)
        shutil.copyfile(self.server / "ca.crt", folder / "ca.crt")
        credentials.write_public_key(self._key(client), key)

    def _key(self, client: int) -> Path:
        return self.server / "sites" / f"{client}.pub"

    def _numbered(self, pattern: str) -> list[int]:
        paths = (self.server / "sites").glob(pattern)
        return sorted(int(path.stem) for path in paths if path.stem.isdecimal())


def is_site(folder: Path) -> bool:
    return os.path.exists(folder / "node.toml") and not (folder / DESCRIPTION).exists()


def names_in(given: str) -> list[str]:
    """A name that has a comma stands in double quotes."""
    try:
        names = next(csv.reader([given], skipinitialspace=True, strict=True))
    except csv.Error:
        raise BadInputError(f"cannot read --sites {given!r} as names between commas") from None
    return [name.strip() for name in names or [""]]


def port_beside(port: int) -> int:
    return port + 1 if port < 2**16 - 1 else port - 1


def _check_names(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        is_plain = name.isprintable() and name == name.strip() and not re.search(r"[/\\]", name)
        if not (is_plain and 0 < len(name.encode()) <= MAX_NAME_BYTES):
            raise BadInputError(
                f"{name!r} cannot name a site; use 1 to {MAX_NAME_BYTES} bytes of printable text, "
                "with no slash or backslash"
            )
        if name.casefold() in seen:
            raise BadInputError(f"the name {name} is taken by another site")
        seen.add(name.casefold())
