"""No flipped bit changes a result in silence, and a newer format is refused by name."""

import json
import logging
import random
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import REPOSITORY

import undrift
from conf import formats
from conf.errors import BadInputError
from server_app.storage.run_folder import RunFolder
from strategies.privacy.ledger import Entry, Ledger
from task.export import described, import_model
from task.files import load_state
from undrift.studies.choose import ledger as choices

STORED = REPOSITORY / "tests/stored/format-2"
TABLE = ["task=table", "task.label=outcome", f"task.sites={STORED / 'hospitals'}", "rounds=1"]
ENTRY = Entry(run="a", round=1, kind="steps", rate=0.5, noise=2.0, times=3, id="new")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return undrift.run(*TABLE, strategy="scaffold", out=tmp_path_factory.mktemp("run")).path


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "r"))


def flips(path, count=120):
    """Flip one bit at a time: in each of the last bytes, and in others at random."""
    whole, draw = path.read_bytes(), random.Random(0)
    for place in [-1, -2, *draw.sample(range(len(whole)), min(count, len(whole)))]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        yield place


def assert_same_or_refused(path, read):
    before, refusals = read(), 0
    for place in flips(path):
        try:
            np.testing.assert_equal(read(), before, f"byte {place}")
        except BadInputError:
            refusals += 1
    assert refusals > 75


READERS = {
    "config.yaml": lambda run: RunFolder(run).read(),
    "partition.json": lambda run: RunFolder(run).read(),
    "summary.json": lambda run: RunFolder(run).summary(),
    "metrics.jsonl": lambda run: RunFolder(run).metrics(),
    "model.json": described,
    "model.safetensors": lambda run: [p.tolist() for p in import_model(run).model.parameters()],
    "checkpoint.safetensors": lambda run: load_state(run / "checkpoint.safetensors"),
    "clients/0/round-1.safetensors": lambda run: load_state(run / "clients/0/round-1.safetensors"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_flipped_bit_in_a_run_is_found(run, name):
    assert_same_or_refused(run / name, lambda: READERS[name](run))


def test_a_flipped_bit_in_a_ledger_is_found_even_in_a_line_of_format_1():
    ledger = Ledger(Path(shutil.copy(STORED / "federation/site-east/ledger.jsonl", ".")))
    earlier = ledger.entries()
    ledger.charge(ENTRY)
    assert ledger.entries()[:-1] == earlier
    whole = ledger.path.read_bytes()
    assert_same_or_refused(ledger.path, ledger.entries)
    ledger.path.write_bytes(whole.partition(b"\n")[2])
    with pytest.raises(BadInputError, match="damaged"):
        ledger.entries()


def test_a_ledger_that_has_lost_its_end_is_refused_and_a_kill_loses_nothing():
    ledger, length = Ledger(Path("ledger.jsonl")), Path("ledger.length.json")
    ledger.charge(ENTRY)
    first, noted = ledger.path.read_bytes(), length.read_bytes()
    ledger.charge(second := ENTRY.model_copy(update={"id": "second"}))
    length.write_bytes(noted)  # as after a kill between the two files
    assert len(ledger.entries()) == 2
    ledger.charge(second)
    noted = length.read_bytes()
    assert_same_or_refused(length, ledger.entries)
    length.write_bytes(noted)
    for rest in (ledger.path.read_bytes()[:-9], first, b""):
        ledger.path.write_bytes(rest)
        with pytest.raises(BadInputError, match="of the 2 lines"):
            ledger.epsilon()
    ledger.path.unlink()
    with pytest.raises(BadInputError, match="only 0 of the 2 lines"):
        ledger.charge(ENTRY)


def test_a_flipped_bit_in_the_privacy_key_is_found(cli):
    private = "model=linear clients=2 privacy.unit=record privacy.noise=2 local.steps=1 rounds=1"
    assert cli("run", *private.split(), "out=r")[0] == 0
    whole = (key := Path("r/privacy.key")).read_bytes()
    key.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
    status, told = cli("resume", "r", "rounds=2")
    assert (status, "privacy.key is damaged" in told) == (2, True)
    key.unlink()
    status, told = cli("resume", "r", "rounds=2")
    assert (status, "get other noise" in told) == (0, True)
    assert cli("resume", "r", "rounds=3")[0] == 0


def test_a_flipped_bit_in_a_choices_scores_is_found(caplog):
    shutil.copytree(STORED / "choice/splits", "splits")
    identity = json.loads(Path("splits/ledger.json").read_text())["identity"]
    ledger = choices.Ledger(Path(), identity, ["fedavg"])

    def read():
        for _, _, outcome in ledger.read():
            return vars(outcome)
        raise BadInputError

    with caplog.at_level(logging.ERROR, "undrift"):
        assert_same_or_refused(Path("splits/0-0.npz"), read)
    assert_same_or_refused(Path("splits/ledger.json"), lambda: choices.first_format(Path()))


def test_a_changed_trial_in_a_sweep_is_found(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with sqlite3.connect("sweep/study.db") as study:
        study.execute("UPDATE trial_values SET value = 0.99 WHERE trial_id = 1")
    status, printed = cli(*json.loads(Path("expected.json").read_text())["sweep"], "--trials=3")
    assert (status, "study.db is damaged" in printed) == (2, True)


def test_a_missing_predictor_is_not_replaced_by_the_plain_weights(cli):
    undrift.run(*TABLE, strategy="fedhb_mixture", out="r")
    Path("r/predictor.safetensors").unlink()
    status, printed = cli("predict", "r", STORED / "new.csv")
    assert (status, "predictor.safetensors" in printed) == (2, True)


def test_a_run_resumed_with_other_code_is_not_taken_for_the_old_codes(cli):
    code = "import undrift\nclass Edited(undrift.FedAvg):\n    pass\n"
    Path("edited.py").write_text(code)
    undrift.run(*TABLE, "strategy._target_=edited.Edited", out="r")
    first = RunFolder("r").read().own_code
    Path("edited.py").write_text(code + "RATE = 2\n")
    assert "code has changed" in cli("resume", "r", "rounds=2")[1]
    assert "code has changed" not in cli("resume", "r", "rounds=3")[1]
    assert RunFolder("r").read().own_code.startswith(f"{first}+")


def test_another_layout_is_no_damage_and_an_edit_must_say_that_it_is_one(cli, run):
    before, path = cli("predict", run, STORED / "new.csv"), run / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True, indent="\r\n"))
    assert cli("predict", run, STORED / "new.csv") == before

    config = yaml.safe_load((run / "config.yaml").read_text())
    config["local"]["lr"] = 0.3
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    status, printed = cli("resume", run, "rounds=2")
    assert (status, "config.yaml is damaged" in printed) == (2, True)
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"checksum": None}))
    assert undrift.load_run(run).config["local"]["lr"] == 0.3


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("table/config.yaml", "resume table"),
        ("table/model.json", "predict table new.csv"),
        ("table/model.json", "run init=table"),
        ("table/summary.json", "predict table new.csv"),
        ("sweep/sweep.json", "sweep"),
        ("choice/choice.json", "report choice"),
        ("choice/splits/ledger.json", "choice"),
        ("federation/deployment.json", "deploy add federation south"),
    ],
)
def test_a_newer_format_gets_one_message(cli, name, command):
    for part in ("hospitals", Path(name).parts[0]):
        shutil.copytree(STORED / part, part)
    Path(name).write_text('{"format_version": 9, "checksum": "of another kind"}')
    words = json.loads((STORED / "expected.json").read_text()).get(command) or command.split()
    status, printed = cli(*words)
    assert status == 2
    assert "has format 9, and this Undrift reads up to" in printed.splitlines()[-1]


def test_a_newer_line_in_a_ledger_gets_that_message_too():
    Path("ledger.jsonl").write_text('{"format_version": 9}\n')
    with pytest.raises(formats.NewerFormatError):
        Ledger(Path("ledger.jsonl")).charge(ENTRY)
