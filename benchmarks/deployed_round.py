"""Seconds a round on loopback with TLS and keys: our server and nodes beside stock Flower's.

    python benchmarks/deployed_round.py [--only WORD]

It takes about ten minutes, and the 20 sites need 8 GB of memory.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from conf.overrides import parse
from server_app.storage.run_folder import RunFolder
from task.files import write_atomically
from undrift.deploy import scripts
from undrift.deploy.flower.registry import register_sites
from undrift.deploy.folder import Deployment
from undrift.deploy.rehearsal import Rehearsal, rehearse
from undrift.deploy.server.training import deployed_config
from undrift.engines.flower_tools import free_port, superlink, write_app
from undrift.engines.submission import submit

SMALL, LARGE = 650, 25_000_000
WIDE = """
from torch import nn

class Wide(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(64, 4963), nn.Linear(4963, 4963), nn.Linear(4963, 10)
        super().__init__(nn.Flatten(), *layers)
"""
NO_OP = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.train()
def echo(message, context):
    [weights] = message.content["weights"].to_numpy_ndarrays()
    changed = weights + np.float32(context.node_id % 1000)
    return Message(RecordDict({{"weights": ArrayRecord([changed])}}), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {sites}:
        time.sleep(0.2)
    for _ in range({rounds}):
        weights = np.random.default_rng().random({size}, np.float32)  # no two chunks alike
        began = time.perf_counter()
        content = RecordDict({{"weights": ArrayRecord([weights])}})
        replies = list(grid.send_and_receive([Message(content, n, "train") for n in nodes]))
        assert all(reply.has_content() for reply in replies)
        print("SECONDS", time.perf_counter() - began)
"""
STOCK_SERVER = (
    "flower-superlink --enable-supernode-auth --ssl-ca-certfile ca.crt --ssl-certfile server.pem "
    "--ssl-keyfile server.key"
)
STOCK_NODE = (
    "flower-supernode --root-certificates ca.crt --auth-supernode-private-key node.key "
    "--node-config node.toml"
)


def federation(root: Path, sites: int) -> Deployment:
    names = [f"s{number:02}" for number in range(sites)]
    return Deployment.create(root / "federation", "127.0.0.1", free_port(), names)


@contextlib.contextmanager
def on_stock_flower(deployment: Deployment, scratch: Path) -> Iterator[Rehearsal]:
    """Bring up Flower's own SuperLink, which has one port for all, and its own nodes."""
    rehearsal = Rehearsal(deployment, scratch)
    own = rehearsal.deployment = replace(deployment, control_port=deployment.port)
    start_with(own.server, f"{STOCK_SERVER} --port {own.port}")
    command = [str(own.server / "start.sh")]
    with contextlib.ExitStack() as running:
        running.enter_context(superlink(command, own.port, own.connection, scratch, rehearsal.env))
        register_sites(own)
        for client in own.clients():
            start_with(own.site(client), f"{STOCK_NODE} --port {free_port()}")
            running.enter_context(rehearsal.site(client))
        yield rehearsal


def start_with(folder: Path, command: str) -> None:
    write_atomically(folder / "start.sh", scripts.start_script(command), scripts.EXECUTABLE)


def no_op(sites: int, rounds: int, size: int, root: Path) -> list[float]:
    with on_stock_flower(federation(root, sites), root) as rehearsal:
        write_app(app := rehearsal.scratch / "noop", {})
        (app / "noop.py").write_text(NO_OP.format(sites=sites, rounds=rounds, size=size))
        project = (app / "pyproject.toml").read_text().replace("server_app.app:app", "noop:server")
        (app / "pyproject.toml").write_text(project.replace("client_app.app:app", "noop:client"))
        command = ["flwr", "run", str(app), "--stream"]
        printed = subprocess.check_output(command, env=rehearsal.env, text=True)
    return [float(line.split()[1]) for line in printed.splitlines() if line.startswith("SECONDS")]


def undrift(
    sites: int, settings: str, root: Path, own_data: bool = False, is_stock: bool = False
) -> list[float]:
    deployment, table = federation(root, sites), np.column_stack(load_digits(return_X_y=True))
    for client, folder in enumerate(map(deployment.site, range(sites))):
        np.savetxt(folder / "own.csv", table[client::sites], "%d", ",")
        (folder / "wide.py").write_text(WIDE)
        with (folder / "node.toml").open("a") as file:
            if own_data:
                print('data = "own.csv"', file=file)
            if not is_stock:
                print('policy.modules = "wide"\npolicy.tasks = "digits"', file=file)
    sys.path.append(str(deployment.site(0)))
    config = deployed_config(
        parse([*settings.split(), f"clients={sites}", f"out={root / 'run'}"])[0]
    )
    if is_stock:
        with on_stock_flower(deployment, root) as rehearsal:
            submit(config, root, rehearsal.env, [])
    else:
        rehearse(deployment, config)
    return [record["seconds"] for record in RunFolder(root / "run").metrics()]


SCAFFOLD = "strategy=scaffold partition=iid"
HEAVY = "model._target_=wide.Wide partition=iid local.steps=1 local.lr=0.001 eval_every=7 rounds=7"
CASES: dict[str, Callable[[Path], list[float]]] = {
    "2 sites, stock, no-op": partial(no_op, 2, 7, SMALL),
    "2 sites, stock, the server evaluates": partial(
        undrift, 2, f"{SCAFFOLD} rounds=5", is_stock=True
    ),
    "2 sites, stock, the sites evaluate": partial(
        undrift, 2, f"{SCAFFOLD} rounds=3", own_data=True, is_stock=True
    ),
    "2 sites, ours, the server evaluates": partial(undrift, 2, f"{SCAFFOLD} rounds=31"),
    "2 sites, ours, the sites evaluate": partial(
        undrift, 2, f"{SCAFFOLD} rounds=31", own_data=True
    ),
    "20 sites, stock, no-op": partial(no_op, 20, 3, SMALL),
    "20 sites, ours, the server evaluates": partial(undrift, 20, f"{SCAFFOLD} rounds=9"),
    "20 sites, ours, the sites evaluate": partial(
        undrift, 20, f"{SCAFFOLD} rounds=9", own_data=True
    ),
    "100 MB, stock, no-op": partial(no_op, 2, 5, LARGE),
    "100 MB, ours": partial(undrift, 2, HEAVY),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases with this in their name")
    only = parser.parse_args().only
    print(f"{'':38} median  (range)           load before")
    for name, case in CASES.items():
        if only in name:
            load = os.getloadavg()[0]
            with tempfile.TemporaryDirectory() as root:
                seconds = case(Path(root))
            spread = f"({min(seconds):.2f} to {max(seconds):.2f})"
            print(
                f"{name:38} {statistics.median(seconds):6.2f}  {spread:17} {load:.1f}", flush=True
            )


if __name__ == "__main__":
    main()
