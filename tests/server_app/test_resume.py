"""Kills, full disks and changed settings."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    REPOSITORY,
    metrics_of,
    rounds_logged,
    run_on,
    summary_of,
    wait_for,
    write_digits,
)

from conf.errors import RunFailedError
from server_app.storage.run_folder import RunFolder

SCAFFOLD = "strategy=scaffold clients=4 fraction=0.5"


def trace(folder):
    """Return all that a run recorded, but for its timings."""
    return [{**entry, "seconds": 0} for entry in [summary_of(folder), *metrics_of(folder)]]


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "undrift", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_three_rounds_and_three_more_equal_six_even_in_a_moved_folder(cli):
    run_on(f"{SCAFFOLD} rounds=6 out=whole")
    run_on(f"{SCAFFOLD} rounds=3 out=first")
    shutil.move("first", "parts")
    assert cli("resume", "parts", "rounds=6", "workers=2", "strategy=scaffold")[0] == 0
    assert trace("parts") == trace("whole")
    assert cli("resume", "parts")[0] == 0
    assert trace("parts") == trace("whole")


def test_a_disk_that_fills_at_any_write_loses_nothing(monkeypatch):
    run_on(f"{SCAFFOLD} rounds=2 out=whole")
    for room in itertools.count():
        writes = itertools.count()

        def fsync(_, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                run_on(f"{SCAFFOLD} rounds=2 out=r{room}")
                break
            except RunFailedError as error:
                reason = str(error)
        assert "No space left" in reason
        began = RunFolder(f"r{room}").holds_run()
        run_on(f"resume=r{room}" if began else f"{SCAFFOLD} rounds=2 out=r{room}")
        assert trace(f"r{room}") == trace("whole")
    assert room > 20


def test_torn_writes_are_cleared_away():
    run_on(f"{SCAFFOLD} rounds=4 out=whole")
    run_on(f"{SCAFFOLD} rounds=2 out=r")
    with Path("r/metrics.jsonl").open("a") as file:
        file.write('{"round": 3, "cli')
    Path("r/checkpoint.safetensors.1.partial").write_text("half")
    run_on("resume=r rounds=4")
    assert trace("r") == trace("whole")
    assert not list(Path("r").rglob("*.partial"))


@pytest.mark.slow
def test_sigkill_and_ctrl_c_of_a_real_process(cli):
    run_on(f"{SCAFFOLD} rounds=150 out=whole")
    process = start("run", *SCAFFOLD.split(), "rounds=150", "workers=2", "out=r")
    wait_for(lambda: rounds_logged("r") >= 3)
    process.send_signal(signal.SIGSTOP)
    assert cli("resume", "r") == (2, f"error: another process is writing {Path('r').resolve()}\n")
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate(timeout=30)
    wait_for(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers), 30)

    killed_at = rounds_logged("r")
    process = start("resume", "r")
    wait_for(lambda: rounds_logged("r") >= killed_at + 3)
    os.killpg(process.pid, signal.SIGINT)
    printed = process.communicate(timeout=30)[1]
    assert (process.returncode, summary_of("r")["status"]) == (130, "interrupted")
    assert printed.endswith(f"undrift resume {Path('r').resolve()}\n")
    assert "Traceback" not in printed

    assert cli("resume", "r", "workers=1")[0] == 0
    assert trace("r") == trace("whole")


@pytest.mark.slow
def test_fifty_kills_at_random_moments():
    # A wide model, so that much of the time, and so many of the kills, fall within writes.
    settings = f"{SCAFFOLD} model=mlp model.hidden=4096 local.steps=1 local.lr=0.01 rounds=400"
    run_on(f"{settings} out=whole")
    draw, process = random.Random(0), start("run", *settings.split(), "out=r")
    for _ in range(50):
        assert "scaffold on digits" in process.stderr.readline()
        time.sleep(draw.uniform(0, 0.3))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        process = start("resume", "r")
    process.communicate()
    assert process.returncode == 0
    assert trace("r") == trace("whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("local.lr=0.2", "local.lr cannot change in a resumed run: it was 0.1, not 0.2"),
        ("strategy=fedavg", "strategy cannot change"),
        ("strategy.option=1", "strategy.option cannot change"),
        ("local.steps=3", "local.steps cannot change"),
        ("threads=2", "threads cannot change"),
        ("seed=1", "seed cannot change"),
        ("out=elsewhere", "out cannot change"),
        ("rounds=1", "the run has done 2"),
        ("roundz=9", "did you mean rounds?"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_by_name(cli, change, message):
    run_on(f"{SCAFFOLD} rounds=2 out=r")
    before = trace("r")
    status, printed = cli("resume", "r", change)
    assert (status, trace("r")) == (2, before)
    assert message in printed


def test_changed_data_are_refused_and_moved_data_are_not(cli):
    run_on(f"task.path={write_digits('a.csv')} rounds=1 out=r")
    write_digits("a.csv", lambda row, _: row > 0)
    status, printed = cli("resume", "r", "rounds=2")
    assert status == 2
    assert "a.csv) differ" in printed
    assert cli("resume", "r", "rounds=2", f"task.path={write_digits('b.csv')}")[0] == 0


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "config.yaml", "partition.json"])
def test_a_damaged_folder_is_named(cli, name):
    run_on("rounds=1 out=r")
    Path("r", name).write_text("[")
    status, printed = cli("resume", "r")
    assert (status, printed.count("\n")) == (2, 1)


def test_added_rounds_leave_the_schedule_as_it_was():
    run_on("local.schedule=cosine local.schedule_rounds=3 rounds=5 out=whole")
    run_on("local.schedule=cosine rounds=3 out=r")
    run_on("resume=r rounds=5")
    assert trace("r") == trace("whole")


def test_early_stopping_reads_validation_data_and_survives_a_resume():
    settings = "early_stopping.patience=3 early_stopping.metric=val_accuracy local.lr=1 clients=4"
    stop = run_on(f"{settings} rounds=100 out=whole")["rounds"]
    scores = [line["val_accuracy"] for line in metrics_of("whole")]
    assert scores.index(max(scores)) == stop - 4
    run_on(f"{settings} rounds={stop - 1} out=r")
    run_on("resume=r rounds=100")
    assert trace("r") == trace("whole")


def test_a_round_writes_only_its_cohorts_state_and_old_versions_go():
    def check(_, record):
        states = list(Path("r/clients").rglob("*.safetensors"))
        fresh = sorted(int(p.parent.name) for p in states if p.stem == f"round-{record['round']}")
        seen.append(fresh == record["clients"] and len(states) <= 2 * 4)

    seen = []
    run_on(f"{SCAFFOLD} rounds=12 out=r", observers=[check])
    assert seen == [True] * 12
    assert len(list(Path("r/clients").rglob("*.safetensors"))) == 4


def test_a_stored_run_of_format_1_resumes(cli):
    shutil.copytree(REPOSITORY / "tests/stored/format-1/scaffold", "r")
    expected = run_on("strategy=scaffold clients=2 rounds=3")
    assert cli("resume", "r", "rounds=3")[0] == 0
    # Not the hash: the stored rounds may come from another kind of processor.
    assert summary_of("r")["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-5)


def test_a_newer_format_is_refused(cli):
    with contextlib.chdir(shutil.copytree(REPOSITORY / "tests/stored/format-1/scaffold", "r")):
        text = Path("config.yaml").read_text()
        Path("config.yaml").write_text(text.replace("format_version: 1", "format_version: 99"))
    assert "has format 99" in cli("resume", "r")[1]


def test_a_stored_model_of_format_1_predicts(cli):
    status, printed = cli(
        "predict", REPOSITORY / "tests/stored/format-1/scaffold", write_digits("d.csv")
    )
    assert (status, [line[0] for line in printed.splitlines()[1:3]]) == (0, ["0", "1"])
