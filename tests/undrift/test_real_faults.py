"""Real SuperLinks and SuperNodes that are killed, held up or far apart. `make test-slow`."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from guarded import TABLE, numbered, use_stock_nodes, write_table
from helpers import REPOSITORY, metrics_of, rounds_logged, run_on, summary_of, wait_for
from test_faults import assert_variates_agree

from conf.errors import RunFailedError
from conf.overrides import parse
from server_app.startup.resuming import config_for
from task.loading.sites import site_paths
from undrift.deploy.flower.registry import register_sites
from undrift.deploy.folder import Deployment
from undrift.deploy.rehearsal import Rehearsal
from undrift.deploy.site.allow import allow
from undrift.engines.flower_tools import flower_environment
from undrift.engines.local import LocalGrid
from undrift.engines.processes import supervised
from undrift.engines.submission import submit

pytestmark = pytest.mark.slow

SCAFFOLD = "strategy=scaffold clients=2 rounds=3"
HELD = f"{SCAFFOLD} strategy._target_=own_strategies.Held out=r"


class Cluster:
    """Two sites and a server that a test can kill with SIGKILL and start again."""

    def __init__(self):
        self.rehearsal = Rehearsal(use_stock_nodes(numbered()), Path.cwd())
        self.deployment = self.rehearsal.deployment
        self.stacks, self.processes, self.pool = {}, {}, ThreadPoolExecutor()

    def start(self, *parts):
        for part in parts:
            self.stacks[part] = contextlib.ExitStack()
            manager = self.rehearsal.server() if part == "server" else self.rehearsal.site(part)
            self.processes[part] = self.stacks[part].enter_context(manager)

    def kill(self, *parts):
        for part in parts:
            self.stacks.pop(part).close()

    def keep_up(self, run):
        """Restart sites that exit, as their systemd units do, until the run ends."""
        while not run.done():
            for part in self.stacks.keys() - {"server"}:
                if self.processes[part].poll() is not None:
                    self.kill(part)
                    time.sleep(10)
                    self.start(part)
            time.sleep(0.5)
        run.result()

    def submit(self, settings):
        config, rehearsal = config_for(parse(settings.split())[0]), self.rehearsal
        server = [self.processes["server"]]
        return self.pool.submit(submit, config, rehearsal.scratch, rehearsal.env, server)

    def assert_variates_agree(self):
        assert_variates_agree(
            "r", lambda c: next(self.deployment.site(c).glob("state/*/clients/*"))
        )


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{REPOSITORY / 'tests'}")
    monkeypatch.setenv("HOLDS", str(Path.cwd()))
    cluster = Cluster()
    try:
        cluster.start("server", 0, 1)
        yield cluster
    finally:
        cluster.kill(*list(cluster.stacks))


@contextlib.contextmanager
def holding(client, server_round):
    """Keep a client from replying. Yields a function that waits until it has saved its state."""
    hold = Path(f"hold-{client}-{server_round}")
    hold.touch()
    yield lambda: wait_for(hold.with_suffix(".reached").exists, 240)
    hold.unlink()


def test_a_node_killed_mid_round_is_dropped_and_returns_with_its_accepted_state(cluster):
    with holding(1, 2) as reached:
        run = cluster.submit(f"{HELD} rounds=9")
        reached()
        cluster.kill(1)
    cluster.start(1)
    cluster.keep_up(run)
    cohorts = [line["clients"] for line in metrics_of("r")]
    assert (cohorts[0], cohorts[1], cohorts[-1]) == ([0, 1], [0], [0, 1])
    cluster.assert_variates_agree()


def test_after_the_superlink_is_killed_the_run_resumes_to_the_same_weights(cluster):
    with holding(1, 2) as reached:
        run = cluster.submit(HELD)
        reached()
        cluster.kill("server")
    with pytest.raises(RunFailedError):
        run.result()
    cluster.start("server")
    cluster.keep_up(cluster.submit("resume=r"))
    assert summary_of("r")["weights_sha256"] == run_on(SCAFFOLD)["weights_sha256"]
    assert [line["round"] for line in metrics_of("r")] == [1, 2, 3]


def test_with_all_nodes_gone_the_run_fails_with_the_reason_and_resumes(cluster):
    with holding(0, 2) as first, holding(1, 2) as second:
        run = cluster.submit(f"{HELD} faults.timeout=30")
        first()
        second()
        cluster.kill(0, 1)
    with pytest.raises(RunFailedError, match="round 2 had 0 usable replies"):
        run.result(timeout=60)
    assert (summary_of("r")["status"], summary_of("r")["rounds"]) == ("failed", 1)
    cluster.start(0, 1)
    cluster.keep_up(cluster.submit("resume=r"))
    assert summary_of("r")["weights_sha256"] == run_on(SCAFFOLD)["weights_sha256"]


def test_a_slow_client_counts_within_the_timeout_and_leaves_no_trace_beyond_it(cluster):
    with holding(1, 2):
        with holding(1, 1) as reached:
            run = cluster.submit(f"{HELD} faults.timeout=45")
            reached()
            time.sleep(15)
        wait_for(lambda: len(metrics_of("r")) == 2, 240)
    cluster.keep_up(run)
    assert [line["clients"] for line in metrics_of("r")] == [[0, 1], [0], [0, 1]]
    cluster.assert_variates_agree()


def test_a_revoked_site_is_shut_out_at_once(cluster):
    cluster.submit("clients=2 rounds=0 out=before").result()
    cluster.deployment.revoke_site(0)
    register_sites(cluster.deployment)
    cluster.submit("rounds=1 out=r").result()
    assert metrics_of("r")[0]["clients"] == [1]


def test_a_message_of_over_512_mib_completes_a_round(cluster, news, tokenizer):
    cluster.kill(1)
    cluster.deployment.revoke_site(1)
    register_sites(cluster.deployment)
    cluster.submit(
        f"task=ag_news task.path={news} task.tokenizer={tokenizer} model.hidden=4736 "
        "strategy=scaffold clients=1 rounds=1 local.steps=1 local.batch_size=1 out=r"
    ).result()
    weights = 25 * 128 + 3 * 4736 * (128 + 4736 + 2) + 4 * 4737
    for direction in ("bytes_up", "bytes_down"):
        assert 2**29 < 2 * 4 * weights < summary_of("r")[direction] < 2 * 4 * weights + 600


@contextlib.contextmanager
def hosts(count):
    """Network namespaces on one bridge, with no route out. Host n is 10.77.0.(n + 1)."""
    names = [f"undrift{os.getpid()}-{n}" for n in range(count)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    try:
        for n, name in enumerate(names):
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
            if n:
                ip(f"-n {names[0]} link add v{n} type veth peer name eth0 netns {name}")
                ip(f"-n {names[0]} link set v{n} master eth0 up")
            else:
                ip(f"-n {name} link add eth0 type bridge")
            ip(f"-n {name} address add 10.77.0.{n + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_the_gru_on_three_hosts_that_each_read_their_own_file(news, tokenizer):
    """Set AG_NEWS to a folder with the real train.csv to use that, and BERT's tokenizer."""
    real = os.environ.get("AG_NEWS")
    lines = Path(real or news, "train.csv").read_text().splitlines(keepends=True)[:9000]
    deployment = use_stock_nodes(Deployment.create(Path("fed"), "10.77.0.1", 9092, sites=3))
    sites = []
    for n in range(3):
        data = deployment.site(n) / "news.csv"
        data.write_text("".join(line for line in lines[n::3] if line[1] != str(n + 1)))
        with (deployment.site(n) / "node.toml").open("a") as file:
            file.write('data = "news.csv"\n')
        sites.append({"partition-id": n, "state": f"local-{n}", "data": str(data)})
    settings = "experiment=ag_news strategy=scaffold rounds=8 device=cpu"
    if not real:
        settings += f" task.tokenizer={tokenizer} model.embedding_scale=10"

    env, log = flower_environment(deployment.path / "flwr"), Path("flower.log").resolve()
    with hosts(4) as (server, *others), contextlib.ExitStack() as running:
        running.enter_context(supervised([*server, str(deployment.server / "start.sh")], log, env))
        wait_for(lambda: "accepts sites [0, 1, 2]" in log.read_text())
        for n, host in enumerate(others):
            running.enter_context(
                supervised([*host, str(deployment.site(n) / "start.sh")], log, env)
            )
        overrides = f'overrides="{settings} out={Path("r").resolve()}"'
        command = [*server, "flwr", "run", "fed/app", "--stream", "--run-config", overrides]
        subprocess.run(command, env=env, check=True, timeout=1200)

    local = run_on(settings, LocalGrid(sites))
    for key in ("status", "weights_sha256", "test_accuracy", "test_f1"):
        assert summary_of("r")[key] == local[key]
    assert local["test_accuracy"] > 0.6
    assert len(list(deployment.path.glob("site-*/state/*/model/tokenizer.json"))) == 3


HEART = (
    "task=table task.label=num task.positive=[1,2,3,4] task.categories=[cp,restecg,slope,thal] "
    "task.columns=[age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num] "
    "task.accept=chol"
)
STRANGER = """
import socket, sys
from pathlib import Path
from test_deploy import Deployment, assert_closed_to_strangers
deployment = Deployment.open(Path("fed"))
assert_closed_to_strangers(deployment, deployment.address)
assert socket.socket().connect_ex((deployment.host, deployment.control_port))
"""


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_four_hospitals_lose_nothing_to_kills_and_a_stranger_gets_nowhere(monkeypatch):
    """Set HEART to a folder with the four processed.*.data files to use those."""
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{REPOSITORY / 'tests'}:{Path(__file__).parent}")
    real = os.environ.get("HEART")
    files = site_paths(real or [str(write_table(f"data/{n}.csv", ord(n) % 4)) for n in "abcd"])
    deployment = Deployment.create(Path("fed"), "10.77.0.1", 9092, [*files][::-1])
    for name, path in files.items():
        shutil.copy(path, site := Path(f"fed/site-{name}"))
        allow(site, site / path.name, (HEART if real else TABLE).split())
    settings = f"{HEART if real else TABLE} strategy=scaffold metric=auroc rounds=60"
    env, log = flower_environment(deployment.path / "flwr"), Path("flower.log").resolve()

    with hosts(6) as (server, *others, stranger), contextlib.ExitStack() as running:
        folders = [deployment.server, *map(deployment.site, range(4))]
        commands = [
            [*h, str(f / "start.sh")] for h, f in zip([server, *others], folders, strict=True)
        ]
        parts = [running.enter_context(contextlib.ExitStack()) for _ in range(6)]
        for part, command in zip(parts, commands, strict=False):
            part.enter_context(supervised(command, log, env))
        train = [*server, "undrift", "deploy", "run", "fed"]
        run = parts[5].enter_context(supervised([*train, *settings.split(), "out=r"], log, env))

        def await_more_rounds():
            wanted = rounds_logged("r") + 2
            wait_for(lambda: rounds_logged("r") >= wanted or run.poll() is not None, 300)
            assert run.poll() is None

        for part, command in zip(parts, commands, strict=False):
            await_more_rounds()
            part.close()  # SIGKILL
            part.enter_context(supervised(command, log, env))
        await_more_rounds()
        parts[5].close()
        status = subprocess.check_output([*server, "undrift", "deploy", "status", "fed"], env=env)
        assert b": interrupted, round " in status
        subprocess.run([*stranger, sys.executable, "-c", STRANGER], env=env, check=True)
        for host in others:
            assert subprocess.check_output([*host, "ss", "-Hltun"]) == b""
        subprocess.run([*train, "resume=r"], env=env, check=True, timeout=600)

    simulated = run_on(f"{settings} task.sites={real or 'data'} clients=4")
    for key in ("status", "weights_sha256", "sites", "test_auroc"):
        assert summary_of("r")[key] == simulated[key]
    assert [line["clients"] for line in metrics_of("r")] == [[0, 1, 2, 3]] * 60
    assert "Traceback" not in log.read_text()


def test_a_killed_launcher_leaves_no_flower_process_and_the_run_resumes():
    from test_flower import left_behind
    from test_resume import start

    before = set(psutil.pids())
    launcher = start("run", *SCAFFOLD.split(), "rounds=60", "engine=flower", "out=r")
    assert "scaffold on digits" in launcher.stderr.readline()
    launcher.kill()
    launcher.communicate()
    wait_for(lambda: not left_behind(before), 20)
    whole = run_on(f"{SCAFFOLD} rounds=60")
    assert run_on("resume=r")["weights_sha256"] == whole["weights_sha256"]
