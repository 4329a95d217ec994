"""Real `flwr run` on Flower's simulation engine."""

import os
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import REPOSITORY, metrics_of, run_on, summary_of

from conf.compose import compose
from undrift.engines.flower import federation_config, private_environment, simulation_link
from undrift.engines.processes import supervised
from undrift.engines.submission import scratch_folder

SETTINGS = "strategy=scaffold model=mlp fraction=0.5 local.momentum=0.5 partition.alpha=0.2"


@pytest.fixture(scope="module")
def flwr_run():
    """Run the checkout's app on a SuperLink that, like a user's, installs dependencies."""
    with scratch_folder() as name:
        scratch = Path(name)
        env = private_environment(scratch) | {"UV_OFFLINE": "1"}
        del env["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]

        def run(overrides, *options, app=REPOSITORY):
            command = ["flwr", "run", ".", "--stream", "-c", f'overrides="{overrides}"', *options]
            done = subprocess.run(
                command, cwd=app, env=env, capture_output=True, text=True, timeout=240
            )
            return done.stdout + done.stderr

        with simulation_link(scratch, env):
            yield run


def settings_in(folder):
    stored = yaml.safe_load(Path(folder, "config.yaml").read_text())
    return {
        key: value
        for key, value in stored.items()
        if key not in ("engine", "out", "run_id", "checksum")
    }


@pytest.mark.parametrize("resumes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_engine_gives_the_same_config_and_weights(flwr_run, cli, resumes):
    # The node count comes from the federation; the run is then resumed under another engine.
    out = Path("flower").resolve()
    nodes = "num-supernodes=6 client-resources-num-cpus=1"
    printed = flwr_run(f"{SETTINGS} rounds=4 out={out}", "--federation-config", nodes)
    assert "completed after 4 rounds" in printed
    one = run_on(f"{SETTINGS} clients=6 rounds=4 out=one")
    two = run_on(f"{SETTINGS} clients=6 rounds=4 workers=2")
    assert summary_of(out)["weights_sha256"] == one["weights_sha256"] == two["weights_sha256"]
    assert summary_of(out)["bytes_down"] == one["bytes_down"]
    assert settings_in(out) == settings_in("one")
    if not resumes:
        return

    before = set(psutil.pids())
    status, printed = cli("resume", out, "rounds=6")
    assert (status, "round 6/6" in printed) == (0, True)
    assert summary_of(out)["weights_sha256"] == run_on("resume=one rounds=6")["weights_sha256"]
    assert [line["round"] for line in metrics_of(out)] == [1, 2, 3, 4, 5, 6]
    assert not left_behind(before)


def left_behind(before):
    """Return new Flower and Ray processes, but for those that another test run started."""
    cache = os.environ["UNDRIFT_CACHE"]
    return [
        process
        for process in psutil.process_iter(["cmdline", "status", "environ"])
        if process.pid not in before
        and process.info["status"] != "zombie"
        and any(word in str(process.info["cmdline"]) for word in ("ray", "flwr", "flower"))
        and (process.info["environ"] or {}).get("UNDRIFT_CACHE", cache) == cache
    ]


@pytest.mark.slow
def test_a_wrong_node_count_prints_the_config_that_fits(flwr_run):
    printed = flwr_run(f"clients=5 out={Path('r').resolve()}")
    assert "has 2 nodes; add --federation-config 'num-supernodes=5" in printed
    assert not Path("r/config.yaml").exists()


@pytest.mark.slow
def test_resume_and_a_misspelt_key_under_flwr_run(flwr_run):
    assert "did you mean rounds?" in flwr_run("round=3")
    run_on(f"{SETTINGS} clients=2 rounds=2 out=r")
    flwr_run(f"{SETTINGS} resume={Path('r').resolve()} rounds=4")
    whole = run_on(f"{SETTINGS} clients=2 rounds=4")
    assert summary_of("r")["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
def test_a_users_folder_is_a_flower_app(flwr_run, cli):
    cli("new", "strategy", "app_idea")
    cli("new", "aggregator", "app_rule")
    settings = "strategy=app_idea aggregator=app_rule clients=2 rounds=2"
    assert "completed after" in flwr_run(f"{settings} out={Path('r').resolve()}", app=Path.cwd())
    assert summary_of("r")["weights_sha256"] == run_on(settings)["weights_sha256"]


@pytest.mark.slow
def test_a_users_strategy_reaches_flower_and_a_failed_run_there_has_status_1(cli):
    cli("new", "strategy", "carried")
    status, printed = cli(
        "run", "engine=flower", "strategy=carried", "clients=2", "local.lr=1e12", "out=r"
    )
    assert (status, summary_of("r")["status"]) == (1, "failed")
    assert "error: training diverged in round 1" in printed


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(1, 0, 0.0), (3, 1, 0.3333), (3, 2, 0.5), (2, 4, 1.0)]
)
def test_workers_share_the_gpus(workers, gpus, share):
    words = federation_config(compose([f"workers={workers}", "threads=2"]), 10, gpus).split()
    assert f"client-resources-num-gpus={share}" in words
    assert f"init-args-num-cpus={2 * workers}" in words


def test_a_supervised_command_takes_even_detached_children_with_it():
    script = f"setsid sleep 600 & echo $! > {shlex.quote(str(Path('pid').resolve()))}; sleep 600"
    with supervised(["sh", "-c", script], Path("log").resolve(), os.environ):
        while not (Path("pid").exists() and Path("pid").read_text().strip()):
            pass
        child = psutil.Process(int(Path("pid").read_text()))
    assert not child.is_running() or child.status() == "zombie"
