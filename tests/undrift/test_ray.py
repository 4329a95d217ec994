"""Runs, multiruns, sweeps and choices on a Ray cluster of two nodes, both on loopback."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY, rounds_logged, run_on, summary_of, wait_for, write_digits

from conf.compose import compose
from conf.errors import BadInputError
from undrift.engines.cluster import Cluster
from undrift.engines.flower import private_environment
from undrift.engines.flower_tools import free_port
from undrift.engines.processes import supervised
from undrift.engines.submission import scratch_folder

SETTINGS = "strategy=scaffold model=mlp clients=4"


@pytest.fixture
def cluster():
    """`start` runs a command on the cluster, and `kill` ends its second node."""
    with scratch_folder() as name, contextlib.ExitStack() as stack:
        scratch, port = Path(name), free_port()
        nodes = [sys.executable, str(REPOSITORY / "tests/ray_nodes.py"), str(port)]
        env = private_environment(scratch)
        keeper = stack.enter_context(supervised(nodes, scratch / "log", env))
        wait_for(lambda: (scratch / "ready").exists() or keeper.poll() is not None)
        assert keeper.poll() is None, (scratch / "log").read_text()

        def start(words, prefix=()):
            process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "undrift", *words.split()],
                env=env | {"RAY_ADDRESS": f"127.0.0.1:{port}"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(process.kill)
            return process

        yield SimpleNamespace(start=start, kill=(scratch / "kill").touch)


def ended(process):
    printed = process.communicate(timeout=400)[0]
    return process.returncode, printed


@pytest.mark.slow
def test_flower_loses_a_machine_and_no_bit(cluster):
    process = cluster.start(f"run {SETTINGS} engine=flower rounds=20 out=spread")
    wait_for(lambda: process.poll() is not None or rounds_logged("spread") >= 3, 300)
    cluster.kill()
    status, printed = ended(process)
    assert (status, "A machine has left the cluster" in printed) == (0, True), printed
    alone = run_on(f"{SETTINGS} rounds=20")
    assert summary_of("spread")["weights_sha256"] == alone["weights_sha256"]
    assert not [*Path("spread").glob(".ray-*")]


@pytest.mark.slow
def test_a_multirun_loses_a_machine_and_no_bit(cluster):
    settings = f"{SETTINGS} rounds=150"
    process = cluster.start(f"run -m {settings} seed=0,1 hydra/launcher=ray out=all")
    folders = [Path(f"all/{seed}-seed={seed}") for seed in (0, 1)]
    wait_for(lambda: process.poll() is not None or min(map(rounds_logged, folders)) >= 2, 300)
    assert not any((folder / "summary.json").exists() for folder in folders)
    cluster.kill()
    status, printed = ended(process)
    assert status == 0, printed
    for seed, folder in enumerate(folders):
        alone = run_on(f"{settings} seed={seed}")
        assert summary_of(folder)["weights_sha256"] == alone["weights_sha256"]


@pytest.mark.slow
def test_a_sweep_and_a_choice_find_what_they_find_on_one_machine(cluster, cli):
    assert cli("new", "strategy", "mine")[0] == 0
    write_digits("rows.csv")
    problem = "task.path=rows.csv clients=3 strategy=fedavg,mine"
    commands = {
        "sweep.json": f"sweep {problem} rounds=8 local.lr=interval(0.001,0.1) --trials 6 --seeds 1",
        "choice.json": f"choose {problem} rounds=2 --trials 1 --margin 0.5",
    }
    found = {}
    for file, command in commands.items():
        words = command.replace(" --", f" hydra/launcher=ray out=spread-{file} --", 1)
        status, printed = ended(cluster.start(words))
        assert status == 0, printed
        assert cli(*command.replace(" --", f" out=here-{file} --", 1).split())[0] == 0
        found[file] = [
            json.loads(Path(f"{w}-{file}", file).read_text()) for w in ("spread", "here")
        ]
    spread, here = found["sweep.json"]
    assert spread["trials"] == here["trials"]
    spread, here = (summary_of(f"{where}-choice.json/winner") for where in ("spread", "here"))
    assert spread["weights_sha256"] == here["weights_sha256"]


@pytest.mark.slow
def test_a_machine_that_lacks_the_folder_is_named_before_any_round(cluster):
    Path("private").mkdir()
    hide = 'mount -t tmpfs none private && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "--"]
    command = "run -m seed=0,1 hydra/launcher=ray out=private/all"
    status, printed = ended(cluster.start(command, prefix))
    assert (status, "put out on a shared disk" in printed) == (2, True), printed


def test_room_is_counted_machine_by_machine():
    resources = [{"CPU": 5.0, "GPU": 1.0}, {"CPU": 3.0}, {}, {"CPU": 64.0}]
    nodes = [{"NodeID": n, "Alive": n < 3, "Resources": r} for n, r in enumerate(resources)]
    cluster = Cluster(SimpleNamespace(nodes=lambda: nodes))
    assert cluster.room_for(compose(["threads=2", "device=cpu"])) == 3
    assert cluster.room_for(compose(["threads=2"])) == 1
    with pytest.raises(BadInputError, match="no machine of the Ray cluster has 6 CPU;"):
        cluster.room_for(compose(["threads=2", "workers=3", "device=cpu"]))


@pytest.mark.parametrize(
    ("words", "address", "message"),
    [
        ("run -m seed=0,1 hydra/launcher=ray", "", "set RAY_ADDRESS to the HOST:PORT"),
        ("run engine=flower", "ray://127.0.0.1:{port}", "set RAY_ADDRESS to the HOST:PORT"),
        ("run engine=flower", "127.0.0.1:{port}", "no Ray cluster answers at RAY_ADDRESS"),
        ("run -m seed=0,1 hydra/launcher=ray engine=flower", "", "choose one"),
        ("run -m seed=0,1 hydra/launcher=ray hydra.launcher.n_jobs=2", "", "takes no hydra."),
        ("choose hydra/launcher=joblib", "", "Its one launcher is ray"),
    ],
)
def test_a_mistake_is_refused_at_once(cli, monkeypatch, words, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=free_port()))
    status, printed = cli(*words.split(), "out=out")
    assert (status, message in printed, Path("out").exists()) == (2, True, False), printed
