"""A deployment's folder: the server's files, and one folder to hand to each site."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from conf.errors import BadInputError
from task.files import write_atomically, write_json
from undrift.deploy import credentials, scripts
from undrift.engines.flower_tools import write_app, write_connection

FORMAT_VERSION = 1
MAX_SITES = 1000
LOOPBACK = ("127.0.0.1", "localhost")
FIRST_NODE_PORT = 9094
EXECUTABLE = 0o777
_HOST = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")


@dataclass(frozen=True)
class Deployment:
    path: Path
    host: str
    port: int

    @classmethod
    def create(cls, path: Path, host: str, port: int, sites: int) -> Self:
        if not _HOST.fullmatch(host):
            raise BadInputError(f"--host {host} should be a host name or an IPv4 address")
        if not 0 < port < 2**16:
            raise BadInputError(f"--port {port} should lie between 1 and 65535")
        if not 0 <= sites <= MAX_SITES:
            raise BadInputError(f"--sites {sites} should lie between 0 and {MAX_SITES}")
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadInputError(f"{path} is not empty; choose a new folder")
        deployment = cls(path.resolve(), host, port)
        deployment._write_server()
        for _ in range(sites):
            deployment.add_site()
        deployment.write_flower_files()
        described = {"format_version": FORMAT_VERSION, "host": host, "port": port}
        write_json(path / "deployment.json", described)
        return deployment

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            described = json.loads((path / "deployment.json").read_bytes())
            return cls(path.resolve(), str(described["host"]), int(described["port"]))
        except (OSError, ValueError, KeyError, TypeError):
            raise BadInputError(
                f"{path} holds no deployment; write one with `undrift deploy init`"
            ) from None

    @property
    def server(self) -> Path:
        return self.path / "server"

    def site(self, client: int) -> Path:
        return self.path / f"site-{client}"

    def keys(self) -> dict[int, EllipticCurvePublicKey]:
        """Return the public key of each site that may connect."""
        clients = self._clients("*.pub")
        return {client: credentials.read_public_key(self._key(client)) for client in clients}

    def add_site(self, own_key: Path | None = None) -> int:
        """Return the new site's id. Ids are never used twice, since state is kept under them."""
        client = max(self._clients("*.pub") + self._clients("*.revoked"), default=-1) + 1
        folder = self.site(client)
        if own_key:
            key = credentials.read_public_key(own_key)
            if key in self.keys().values():
                raise BadInputError(f"a site already has the key in {own_key}")
        else:
            key = credentials.write_node_key(folder / "node.key")
        command = [
            *("flower-supernode", "--superlink", f"{self.host}:{self.port}"),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", "node.key"),
            *("--node-config", "node.toml", "--port", str(self._node_port(client))),
        ]
        write_atomically(folder / "start.sh", scripts.start_script(command), EXECUTABLE)
        write_atomically(folder / "node.toml", scripts.node_config(client))
        unit = scripts.systemd_unit(f"Undrift site {client}", folder.name)
        write_atomically(folder / f"undrift-{folder.name}.service", unit)
        shutil.copyfile(self.server / "ca.crt", folder / "ca.crt")
        credentials.write_public_key(self._key(client), key)
        return client

    def revoke_site(self, client: int) -> None:
        if client not in self._clients("*.pub"):
            raise BadInputError(f"there is no site {client}; there are {self._clients('*.pub')}")
        self._key(client).rename(self._key(client).with_suffix(".revoked"))

    def connection(self, port: int) -> dict[str, str | bool]:
        """Return how `flwr` reaches the SuperLink from the server's own machine."""
        return {"address": f"127.0.0.1:{port}", "root-certificates": str(self.server / "ca.crt")}

    def write_flower_files(self) -> None:
        """Write what `flwr run` needs, for the current sites and this folder's current place."""
        write_app(self.path / "app", {"overrides": "", "nodes": len(self._clients("*.pub"))})
        write_connection(self.path / "flwr", self.connection(self.port))

    def run_command(self, flower_home: Path) -> str:
        home, app = shlex.quote(str(flower_home)), shlex.quote(str(self.path / "app"))
        overrides = shlex.quote('overrides="strategy=scaffold rounds=5"')
        return f"FLWR_HOME={home} flwr run {app} --stream --run-config {overrides}"

    def _write_server(self) -> None:
        hosts = list(dict.fromkeys([self.host, *LOOPBACK]))
        credentials.write_certificates(self.path / "ca", self.server, hosts)
        listen = "127.0.0.1" if self.host in LOOPBACK else "0.0.0.0"
        command = [
            *("flower-superlink", "--host", listen, "--port", str(self.port)),
            *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem"),
            *("--ssl-keyfile", "server.key", "--enable-supernode-auth"),
        ]
        script = scripts.start_script(command, before=scripts.REGISTER)
        write_atomically(self.server / "start.sh", script, EXECUTABLE)
        unit = scripts.systemd_unit("Undrift SuperLink", "federation/server")
        write_atomically(self.server / "undrift-server.service", unit)

    def _node_port(self, client: int) -> int:
        """Return a loopback port of the node's own, so that sites can share a machine."""
        port = FIRST_NODE_PORT + client
        return port + (FIRST_NODE_PORT <= self.port <= port)

    def _key(self, client: int) -> Path:
        return self.server / "sites" / f"{client}.pub"

    def _clients(self, pattern: str) -> list[int]:
        paths = (self.server / "sites").glob(pattern)
        return sorted(int(path.stem) for path in paths if path.stem.isdecimal())
