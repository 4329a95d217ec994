"""Seconds a round on real SuperNodes with TLS: Undrift on `digits` against Flower's no-op round.

    python benchmarks/deployed_round.py

All three cases run on one deployment of two sites on loopback.
"""

import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from conf.compose import compose
from server_app.storage.run_folder import RunFolder
from undrift.deploy.folder import Deployment
from undrift.deploy.rehearsal import Rehearsal, brought_up
from undrift.engines.flower_tools import free_port, write_app
from undrift.engines.submission import submit

SITES, ROUNDS = 2, 8

NO_OP = f"""
import time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.train()
def echo(message, context):
    return Message(message.content, reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {SITES}:
        time.sleep(0.2)
    for _ in range({ROUNDS}):
        began = time.perf_counter()
        content = RecordDict({{"weights": ArrayRecord([np.zeros(650, np.float32)])}})
        replies = list(grid.send_and_receive([Message(content, n, "train") for n in nodes]))
        assert all(reply.has_content() for reply in replies)
        print("SECONDS", time.perf_counter() - began)
"""


def no_op_rounds(rehearsal: Rehearsal) -> list[float]:
    app = rehearsal.scratch / "noop"
    write_app(app, {})
    (app / "noop.py").write_text(NO_OP)
    project = (app / "pyproject.toml").read_text()
    project = project.replace("server_app.app:app", "noop:server")
    (app / "pyproject.toml").write_text(project.replace("client_app.app:app", "noop:client"))
    printed = subprocess.check_output(
        ["flwr", "run", app, "--stream"], env=rehearsal.env, text=True
    )
    return [float(line.split()[1]) for line in printed.splitlines() if line.startswith("SECONDS")]


def undrift_rounds(rehearsal: Rehearsal, out: Path) -> list[float]:
    settings = f"strategy=scaffold clients={SITES} rounds={ROUNDS} out={out}"
    submit(compose(settings.split()), rehearsal.scratch, rehearsal.env, [])
    return [record["seconds"] for record in RunFolder(out).metrics()]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        deployment = Deployment.create(root / "federation", "127.0.0.1", free_port(), SITES)
        with brought_up(deployment) as (rehearsal, _):
            seconds = {"Flower's no-op round": no_op_rounds(rehearsal)}
            seconds["Undrift, the server evaluates"] = undrift_rounds(rehearsal, root / "shared")

        table = np.column_stack(load_digits(return_X_y=True))
        for client in range(SITES):
            np.savetxt(deployment.site(client) / "own.csv", table[client::SITES], "%d", ",")
            with (deployment.site(client) / "node.toml").open("a") as file:
                file.write('data = "own.csv"\n')
        with brought_up(deployment) as (rehearsal, _):
            seconds["Undrift, the sites evaluate"] = undrift_rounds(rehearsal, root / "own")

    floor = statistics.fmean(seconds["Flower's no-op round"])
    for case, rounds in seconds.items():
        mean = statistics.fmean(rounds)
        spread = f"({min(rounds):.1f} to {max(rounds):.1f})"
        print(f"{case:<30} {mean:5.1f} s {spread}  {mean / floor:.2f}x")


if __name__ == "__main__":
    main()
