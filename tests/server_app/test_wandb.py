"""The real wandb library, offline or pointed at a port where nothing listens."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from helpers import run_on, summary_of
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from server_app.observers import tracking
from undrift.engines.flower_tools import free_port

SMALL = "clients=3 rounds=2"


@pytest.fixture(autouse=True)
def _private_wandb(monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    wandb.teardown()


def logs_of(folder):
    """Return the records of each offline log, which is in LevelDB's format."""
    logs = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        content, place, parts, records = path.read_bytes(), 7, b"", []
        while place + 7 <= len(content):
            size, kind = (
                int.from_bytes(content[place + 4 : place + 6], "little"),
                content[place + 6],
            )
            parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                records, parts = [*records, Record.FromString(parts)], b""
            place += (left := -place % 32768) * (left < 7)
        logs.append(records)
    return logs


def history(records):
    rows = [{i.key or i.nested_key[0]: i.value_json for i in r.history.item} for r in records]
    return [{key: json.loads(value) for key, value in row.items()} for row in rows if row]


def start_of(records):
    return next(record.run for record in records if record.HasField("run"))


def test_each_job_has_one_run_with_config_curves_a_table_and_the_model(cli):
    assert (
        cli("run", "-m", *SMALL.split(), "seed=0,1", "workers=2", "wandb.mode=offline", "out=m")[0]
        == 0
    )
    assert len(list(Path().rglob("*.wandb"))) == 2
    [records] = logs_of("m/1-seed=1")
    run, rounds = start_of(records), history(records)
    assert (run.run_group, {i.key: i.value_json for i in run.config.update}["seed"]) == ("m", "1")
    assert [row["round"] for row in rounds] == [1, 2]
    assert rounds[-1]["test_accuracy"] == summary_of("m/1-seed=1")["test_accuracy"]
    assert any("per_client" in str(record.summary) for record in records)
    [model] = [record.artifact for record in records if record.artifact.type == "model"]
    assert {entry.path for entry in model.manifest.contents} == {"model.json", "model.safetensors"}


def test_a_resume_continues_the_run_and_the_privacy_key_stays_out():
    run_on(f"{SMALL} wandb.mode=offline privacy.noise=1 privacy.min_signal=0 out=r")
    Path("r/wandb").rename("wandb")
    run_on("resume=r rounds=3")
    [first], [second] = logs_of("."), logs_of("r")
    assert start_of(first).run_id == start_of(second).run_id
    assert history(second)[0]["round"] == 3
    assert Path("r/privacy.key").read_bytes() not in b"".join(r.SerializeToString() for r in first)


def test_nothing_shows_the_size_of_a_secret_cohort():
    run_on(f"{SMALL} wandb.mode=offline privacy.noise=1 privacy.min_signal=0 fraction=0.5 out=r")
    [records] = logs_of("r")
    assert [line["round"] for line in history(records)] == [1, 2]
    sent = "".join(f"{record.history}{record.summary}" for record in records)
    assert "epsilon" in sent
    assert not any(f'"{key}"' in sent for key in ("bytes_up", "bytes_down", "seconds"))


@pytest.mark.parametrize("key", [None, pytest.param("0" * 40, marks=pytest.mark.slow)])
def test_no_key_or_no_network_costs_no_run(cli, monkeypatch, key):
    monkeypatch.setattr(tracking, "START_SECONDS", 2)
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    status, printed = cli("run", *SMALL.split(), "wandb.mode=online", "out=r")
    assert (status, "wandb could not start online" in printed) == (0, True)
    assert [len(history(records)) for records in logs_of("r")] == [2]


def test_each_trial_of_a_sweep_has_one_run(cli):
    cli(
        "sweep",
        *SMALL.split(),
        "local.lr=interval(0.1,1)",
        "wandb.mode=offline",
        "--trials=2",
        "--seeds=0",
        "out=s",
    )
    assert [len(logs_of(trial)) for trial in Path("s/trials").iterdir()] == [1, 1]


@pytest.mark.slow
def test_an_exported_sweeps_agent_command_runs(cli, monkeypatch):
    space = ["strategy=fedavg,fedprox", "strategy.mu=0.1,1", "local.lr=tag(log,interval(0.01,1))"]
    assert cli("sweep", *SMALL.split(), *space, "wandb.mode=offline", "--export-wandb", "w")[0] == 0
    plain, sweep = (
        yaml.safe_load(Path(f"w/{name}.yaml").read_text()) for name in ("fedavg", "fedprox")
    )
    assert (list(plain["parameters"]), plain["run_cap"]) == (["local.lr"], sweep["run_cap"])
    assert sweep["parameters"]["local.lr"] == {
        "distribution": "log_uniform_values",
        "min": 0.01,
        "max": 1,
    }

    drawn = create_sweep_command_args(
        {"args": {"local.lr": {"value": 1e-05}, "strategy.mu": {"value": 1}}}
    )
    macros = {
        "${env}": ["env"],
        "${interpreter}": [sys.executable],
        "${program}": [sweep["program"]],
    }
    macros["${args_no_hyphens}"] = drawn["args_no_hyphens"]
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    subprocess.run(
        [w for word in create_sweep_command(sweep["command"]) for w in macros.get(word, [word])],
        check=True,
    )
    [records] = logs_of(next(Path("runs").iterdir()))
    assert (start_of(records).run_id, sweep["metric"]["name"] in history(records)[0]) == (
        "chosen",
        True,
    )
