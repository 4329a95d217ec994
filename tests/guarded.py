"""Named sites under a policy: their folders, and a grid that reaches them in this process."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas
from flwr.common.serde import message_from_proto, message_to_proto

from client_app.site.handler import Site
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow
from undrift.engines.flower_tools import free_port
from undrift.engines.local import FIRST_NODE_ID, LocalGrid

TABLE = "task=table task.label=outcome task.ignore=[patient] model=linear"
OFFERED = 'policy.features = ["dose", "ward"]\npolicy.labels = ["outcome"]'
SECRET = "Zebedee"
FIRST_SERVER = """\
# The SuperLink starts knowing no keys. Arguments may move it, so then the caller must do this.
if [ $# -eq 0 ]; then undrift deploy register .. & fi
exec flower-superlink --host 127.0.0.1 --port {} --ssl-ca-certfile ca.crt \\
  --ssl-certfile server.pem --ssl-keyfile server.key --enable-supernode-auth "$@"
"""
STOCK_NODE = """\
exec flower-supernode --superlink {} \\
  --root-certificates ca.crt --auth-supernode-private-key node.key \\
  --node-config node.toml --port {} "$@"
"""
_RUNS = itertools.count(1)


def write_table(path, seed=0):
    """Sixty patients, of whom one has a name that must not leave."""
    random = np.random.default_rng(seed)
    dose = random.normal(seed, 1, 60).round(2)
    table = {
        "patient": [SECRET, *["nobody"] * 59],
        "dose": dose,
        "ward": [*"abc"] * 20,
        "outcome": np.where(dose + random.normal(0, 0.5, 60) > seed, "ill", "well"),
    }
    Path(path).parent.mkdir(exist_ok=True)
    pandas.DataFrame(table).to_csv(path, index=False)
    return Path(path).resolve()


def federation(names, policy="", folder="fed", host="127.0.0.1"):
    """Each site has its own table, which is also in data/ for a simulation."""
    deployment = Deployment.create(Path(folder), host, free_port(), names, free_port())
    for client in deployment.clients():
        data = write_table(Path(folder).parent / f"data/{deployment.name(client)}.csv", client)
        add_lines(deployment.site(client), f'data = "{data}"', OFFERED, policy)
    return deployment


def numbered(path="fed", sites=2, host="127.0.0.1"):
    return Deployment.create(Path(path), host, free_port(), sites, free_port())


def _start_with(folder, lines):
    script = folder / "start.sh"
    script.write_text(script.read_text().partition("exec ")[0] + lines)


def use_stock_nodes(deployment, *clients):
    """Edit these sites' scripts, or all, as an operator would who wants Flower's own node."""
    for client in clients or deployment.clients():
        _start_with(deployment.site(client), STOCK_NODE.format(deployment.address, free_port()))
        own = deployment.site(client) / "node.toml"
        lines = own.read_text().splitlines(keepends=True)
        own.write_text("".join(line for line in lines if not line.startswith("policy.")))
    return deployment


def older_federation(version, host="127.0.0.1"):
    """Write the files of two numbered sites in format 1 or 2 over those of a new federation."""
    deployment = use_stock_nodes(numbered(host=host))
    for client, site in enumerate(map(deployment.site, range(2))):
        (site / "node.toml").write_text(f'partition-id = {client}\nstate = "state"\n')
        site.chmod(0o755)
    for name in ("control.token", "control.sha256", "flwr/credentials.yaml"):
        (deployment.path / name).unlink()
    described = {"format_version": version, "host": host, "port": deployment.port}
    if version == 1:
        _start_with(deployment.server, FIRST_SERVER.format(deployment.port))
    else:
        described |= {"control_port": deployment.control_port, "guarded": False, "names": {}}
    (deployment.path / "deployment.json").write_text(json.dumps(described))
    return deployment


def add_lines(site, *lines):
    """A key that is there already gets its new value."""
    new = "\n".join(lines).splitlines()
    names = [line.partition("=")[0] for line in new]
    new = [line for n, line in enumerate(new) if names[n] not in names[n + 1 :]]
    old = (site / "node.toml").read_text().splitlines()
    kept = [line for line in old if "=" not in line or line.partition("=")[0] not in names]
    (site / "node.toml").write_text("".join(f"{line}\n" for line in kept + new))


def offer(deployment, *settings):
    """Have each site list the columns that its file in data/ now has."""
    for client in deployment.clients():
        [file] = Path("data").glob(f"{deployment.name(client)}*")
        allow(deployment.site(client), file, settings)
    return deployment


def audit_of(site):
    return [json.loads(line) for line in (site / "audit.jsonl").read_text().splitlines()]


def over_the_wire(message):
    return message_from_proto(message_to_proto(message))


class GuardedGrid(LocalGrid):
    """One of Flower's runs, whose every message takes the path that it takes in a real node."""

    def __init__(self, deployment):
        super().__init__([{}] * len(deployment.clients()))
        self.folders = dict(enumerate(map(deployment.site, deployment.clients()), FIRST_NODE_ID))
        self.sites = {node: Site(folder) for node, folder in self.folders.items()}
        self.number = next(_RUNS)

    def pull_messages(self, message_ids):
        return [self.deliver(self._pending.pop(each)) for each in message_ids]

    def deliver(self, message):
        vars(message.metadata)["_run_id"] = self.number
        site = self.sites[message.metadata.dst_node_id]
        return over_the_wire(site.handle(over_the_wire(message)))
