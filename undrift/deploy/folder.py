"""A deployment's folder: the server's files, and one folder to hand to each site."""

import json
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
from undrift.engines.flower_tools import write_app, write_connection

DESCRIPTION = "deployment.json"
MAX_SITES = 1000
LOOPBACK = ("127.0.0.1", "localhost")
FIRST_NODE_PORT = 9094
_HOST = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")
_NAME = re.compile(r"\w([\w. -]{0,48}\w)?")


@dataclass(frozen=True)
class Deployment:
    path: Path
    host: str
    port: int
    control_port: int
    """Where runs are submitted. In format 1 that is the sites' port too."""
    is_guarded: bool = False
    """Whether the sites run our own node under a policy, and not a stock SuperNode."""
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
        deployment = cls(path.resolve(), host, port, control_port, bool(names))
        hosts = list(dict.fromkeys([host, *LOOPBACK]))
        credentials.write_certificates(path / "ca", deployment.server, hosts)
        deployment.write_server()
        for client in range(count):
            deployment._write_site(client, names[client] if names else None)
        deployment.save()
        return deployment

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / DESCRIPTION).read_bytes())
            formats.check_format(path, stored, formats.FEDERATION)
            names = {int(client): str(name) for client, name in stored.get("names", {}).items()}
            port, is_guarded = int(stored["port"]), bool(stored.get("guarded"))
            control_port = int(stored.get("control_port", port))
            return cls(path.resolve(), str(stored["host"]), port, control_port, is_guarded, names)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise BadInputError(
                f"{path} holds no deployment; write one with `undrift deploy init`"
            ) from None

    def save(self) -> None:
        """Write all that follows from the list of sites."""
        self.write_flower_files()
        if self.is_open:
            return
        keys = self.keys() if self.is_guarded else {}
        for folder in (
            self.site(client) / "peers" for client in keys if self.site(client).is_dir()
        ):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for client in keys:
                shutil.copyfile(self._key(client), folder / f"{self.name(client)}.pub")
        stored = {"format_version": formats.FEDERATION, "host": self.host, "port": self.port}
        stored |= {"control_port": self.control_port, "guarded": self.is_guarded}
        write_json(self.path / DESCRIPTION, stored | {"names": self.names})

    @property
    def is_open(self) -> bool:
        """Whether its server is the first release's, which takes runs on the sites' port."""
        return self.control_port == self.port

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
        if bool(name) != self.is_guarded:
            advice = "give the site a name" if self.is_guarded else "upgrade it to use names"
            raise BadInputError(
                f"this federation's sites are {'named' if not name else 'numbered'}; {advice}"
            )
        _check_names([*map(self.name, ever), name] if name else [])
        self._write_site(client := max(ever, default=-1) + 1, name, key)
        return client

    def revoke_site(self, client: int) -> None:
        self._key(client).rename(self._key(client).with_suffix(".revoked"))

    def connection(self, port: int) -> dict[str, str | bool]:
        """Return how `flwr` reaches the SuperLink from the server's own machine."""
        return {"address": f"127.0.0.1:{port}", "root-certificates": str(self.server / "ca.crt")}

    def write_flower_files(self) -> None:
        """Write what `flwr run` needs, for the current sites and this folder's current place."""
        write_app(self.path / "app", {"overrides": "", "nodes": len(self.clients())})
        write_connection(self.path / "flwr", self.connection(self.control_port))

    def run_command(self, flower_home: Path) -> str:
        home, app = shlex.quote(str(flower_home)), shlex.quote(str(self.path / "app"))
        overrides = shlex.quote('overrides="strategy=scaffold rounds=5"')
        return f"FLWR_HOME={home} flwr run {app} --stream --run-config {overrides}"

    def write_server(self) -> None:
        script = scripts.start_script(scripts.SERVER_COMMAND.split())
        write_atomically(self.server / "start.sh", script, scripts.EXECUTABLE)
        if not (unit := self.server / "undrift-server.service").exists():
            write_atomically(unit, scripts.systemd_unit("Undrift server", "federation/server"))

    def _write_site(
        self, client: int, name: str | None, key: EllipticCurvePublicKey | None = None
    ) -> None:
        if name:
            self.names[client] = name
        folder = self.site(client)
        key = key or credentials.write_node_key(folder / "node.key")
        stock = [
            *("flower-supernode", "--superlink", self.address),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", "node.key"),
            *("--node-config", "node.toml", "--port", str(self._node_port(client))),
        ]
        script = scripts.start_script(scripts.NODE_COMMAND.split() if name else stock)
        write_atomically(folder / "start.sh", script, scripts.EXECUTABLE)
        write_atomically(folder / "node.toml", scripts.node_config(client, name, self.address))
        unit = scripts.systemd_unit(f"Undrift site {self.name(client)}", folder.name)
        plain = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)  # as systemd wants it
        write_atomically(folder / f"undrift-{plain}.service", unit)
        shutil.copyfile(self.server / "ca.crt", folder / "ca.crt")
        credentials.write_public_key(self._key(client), key)

    def _node_port(self, client: int) -> int:
        """Return a loopback port of a stock node's own, so that sites can share a machine."""
        port = FIRST_NODE_PORT + client
        for taken in sorted({self.port, self.control_port}):
            port += FIRST_NODE_PORT <= taken <= port
        return port

    def _key(self, client: int) -> Path:
        return self.server / "sites" / f"{client}.pub"

    def _numbered(self, pattern: str) -> list[int]:
        paths = (self.server / "sites").glob(pattern)
        return sorted(int(path.stem) for path in paths if path.stem.isdecimal())


def is_site(folder: Path) -> bool:
    return (folder / "node.toml").exists() and not (folder / DESCRIPTION).exists()


def names_in(given: str) -> list[str]:
    return [name.strip() for name in given.split(",")]


def port_beside(port: int) -> int:
    return port + 1 if port < 2**16 - 1 else port - 1


def _check_names(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if not _NAME.fullmatch(name):
            raise BadInputError(
                f"{name!r} cannot name a site; use up to 50 letters and digits, with any dots, "
                "dashes or spaces between them"
            )
        if name.casefold() in seen:
            raise BadInputError(f"the name {name} is taken by another site")
        seen.add(name.casefold())
