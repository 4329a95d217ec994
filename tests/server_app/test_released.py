"""What the first release computed, accepted and stored.

`stored/format-1` was written by that release. To write `pins.safetensors` again, which is right
only with that release installed, run this file as a script.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import undrift
from undrift.report.commands import to_settle

STORED = Path(__file__).resolve().parents[1] / "stored/format-1"
SCHEDULED = "2e9e84f868becd2ce4b09cdeda6d3ebce0cf6dd2676445eec5d7c14853fe6a8e"
"""That release's identity of the sweep with a schedule below."""
DIGITS = (
    "model=mlp model.hidden=6 clients=6 fraction=0.7 rounds=3 local.epochs=2 local.batch_size=64 "
    "local.momentum=0.5 personal.epochs=1"
)
OWN = "task._target_=released_program.blobs clients=4 rounds=3 personal.epochs=1"
NET = f"{OWN} stratify=false probe_model=false model._target_=released_program.Net +model.head=wide"
PLAIN = ["fedavg", "fedprox", "scaffold", "scaffold_prox", "fednova", "ssf", "fedprism", "local"]
PLAIN += ["fedhb_niw", "fedhb_mixture", "ifca", "fedclust", "fedamp", "fedper", "pfedme", "fedbabu"]
PINNED = {name: f"{DIGITS} strategy={name}" for name in PLAIN} | {
    "fedsub": f"{DIGITS} strategy=fedsub fraction=1 local.epochs=null local.steps=4",
    "fedpa": f"{DIGITS} strategy=fedpa strategy.warmup=1 strategy.shrinkage=5",
    "fedbe": f"{DIGITS} strategy=fedbe strategy.epochs=2 strategy.draws=2",
    "parts": f"{DIGITS} strategy=scaffold aggregator=crf server_opt=momentum attack=gaussian",
    "kept and sampled": f"{DIGITS} strategy=fedper codec=randk codec.ratio=0.5 attack=gaussian",
    "flipped": f"{DIGITS} attack=label_flip personal.finetune=true personal.new_clients=1",
    "masked": f"{DIGITS} strategy=scaffold privacy.secure_aggregation=true",
    "numbers": "task=regression task.sites=3 rounds=3 strategy=scaffold",
    "own strategy": f"{NET} strategy._target_=released_program.Drifting codec=randk",
    "own personal strategy": f"{NET} strategy._target_=released_program.OwnHead personal.new_clients=1",
    "own rule": f"{NET} aggregator._target_=released_program.Shortened +aggregator.limit=0.1",
}
HARMED = ("fedhb_niw", "fedhb_mixture", "flipped")
"""In these, adapting at the full rate fails a client's check."""


def weights_of(folder):
    """Return a sample of the global model's and of each client's trainable weights."""
    paths = [*Path(folder).glob("model.safetensors"), *sorted(Path(folder).glob("clients/*/pred*"))]
    tensors = [
        tensor.ravel()
        for path in paths
        for name, tensor in sorted(load_file(path).items())
        if not name.endswith(("buffers", "counters"))
    ]
    return np.concatenate(tensors, dtype=np.float32)[::5].copy()


@pytest.mark.parametrize("name", PINNED)
def test_a_short_run_gives_the_released_weights(name):
    words = PINNED[name].split() + ["personal.checked=false"] * (name in HARMED)
    weights = weights_of(undrift.run(*words).path)
    np.testing.assert_allclose(weights, load_file(STORED / "pins.safetensors")[name], atol=2e-4)


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["fedprism", "table", "fedper", "own_buffers", "compressed"])
def test_a_stored_run_predicts_and_resumes_as_it_did_in_its_release(cli, stored, name):
    expected = stored[name]
    status, _ = cli("predict", name, *expected["predict"])
    rows = [line.split(",") for line in cli.out.splitlines()[1:]]
    assert (status, [row[0] for row in rows]) == (0, expected["labels"])
    assert [float(row[1]) for row in rows] == pytest.approx(expected["chances"], abs=1e-5)

    assert cli("resume", name, "rounds=4", *expected["resume"])[0] == 0
    run = undrift.load_run(name)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    assert run.metrics[-1]["train_loss"] == pytest.approx(expected["train_loss"], abs=1e-5)
    assert run.summary["personal_by_client"] == pytest.approx(expected["personal_by_client"])


def test_a_stored_run_whose_file_reads_otherwise_today_predicts_but_does_not_resume(cli, stored):
    Path("patients.csv").write_text(Path("patients.csv").read_text().replace("ill", "well", 1))
    status, printed = cli("resume", "table", "rounds=4", "task.path=patients.csv")
    assert (status, "misread" in printed, "still predicts" in printed) == (2, True, True)
    assert cli("predict", "table", "new.csv")[0] == 0


@pytest.mark.parametrize("folder", ["format-1/table", "format-2/scaffold"])
def test_the_next_command_has_todays_defaults(folder):
    [problem] = undrift.compare(STORED.parent / folder).problems
    suggested = to_settle([problem.methods[0].runs[0].config], 1)
    assert "task.label=outcome" in suggested
    assert not any(key in suggested for key in ("min_signal", "checked", "safeguard", "stratify"))


def test_a_stored_sweep_is_reported_and_goes_on(cli, stored):
    before = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert "fedprox" in undrift.compare("sweep").answer
    status, printed = cli(*stored["sweep"], "--trials=2", "--seeds=1")
    assert (status, printed.count("done before")) == (0, 1)
    assert cli(*stored["sweep"], "--trials=3", "--seeds=2")[0] == 0
    assert json.loads(Path("sweep/sweep.json").read_text())["trials"][:2] == before
    [problem] = undrift.compare("sweep").problems
    assert [method.seeds for method in problem.methods] == [[1, 2]]


def test_a_stored_sweep_of_a_class_with_a_schedule_goes_on(cli, stored):
    own = ["strategy._target_=strategies.fedprox.FedProx", "+strategy.schedule=constant"]
    words = [word for word in stored["sweep"] if not word.startswith(("strategy", "out"))]
    shutil.copytree("sweep/trials", "own/trials")  # whose format sets the rules for new ones
    Path("own/sweep.json").write_text(json.dumps({"format_version": 1, "identity": [SCHEDULED]}))
    assert cli(*words, *own, "+strategy.mu=0.2", "out=own", "--trials=1", "--seeds=1")[0] == 2
    assert cli(*words, *own, "+strategy.mu=0.1", "out=own", "--trials=1", "--seeds=1")[0] == 0


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    pins = {name: weights_of(undrift.run(*words.split()).path) for name, words in PINNED.items()}
    save_file(pins, STORED / "pins.safetensors")
