"""A program that follows the docs of 0.1.0 gives the weights that it gave there.

`stored/program.safetensors` was written by that release. To write it again, which is right only
with that release installed, run this file as a script.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from released_program import OTHER_HOOKS, blobs
from safetensors.numpy import load_file, save_file

import undrift

PINS = Path(__file__).resolve().parents[1] / "stored/program.safetensors"
BLOBS = "task._target_=released_program.blobs clients=4 rounds=3 personal.epochs=1"
NET = f"{BLOBS} model._target_=released_program.Net +model.head=wide"
PHASED = f"{NET} strategy._target_=released_program.Phased +strategy.pull=0.1"
BRIER = f"{BLOBS} model=mlp model.hidden=4 task.target=released_program.Brier"
PINNED = {
    "phased": f"{PHASED} rounds=4 partition=iid personal.new_clients=1",
    "buffered": f"{NET} strategy._target_=released_program.Buffered clock.spread=1",
    "queries alone": f"{BLOBS} model=linear strategy._target_=released_program.Descending",
    "rule": f"{NET} aggregator._target_=released_program.Midrange",
    "objective": f"{BRIER} local.class_weights=balanced attack=label_flip",
    "refitted objective": f"{BRIER} refit=ridge",
}


def values_of(run):
    """Return the global model and each client's own."""
    paths = [run.path / "model.safetensors", *sorted(run.path.glob("clients/*/pred*"))]
    tensors = [t.ravel() for path in paths for _, t in sorted(load_file(path).items())]
    return np.concatenate(tensors, dtype=np.float32)


@pytest.mark.parametrize("name", PINNED)
def test_its_parts_give_the_released_weights(name):
    found = values_of(undrift.run(*PINNED[name].split()))
    np.testing.assert_allclose(found, load_file(PINS)[name], atol=2e-4)


def test_its_strategy_stops_drops_and_writes_as_it_says():
    run = undrift.run(*PHASED.split(), "partition=iid", rounds=3, seed=0)
    assert (run.summary["reason"], run.config["rounds"]) == ("one to spare", 3)
    assert [line["clients"] for line in run.metrics] == [[1, 2], [0, 1, 3]]
    assert len((run.path / "losses.csv").read_text().splitlines()) == 1 + 4


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("++strategy.pull=-1", "would push"),
        ("codec=topk", "whole"),
        ("fraction=0.5", "every client"),
    ],
)
def test_its_strategy_refuses_what_it_says(word, told):
    with pytest.raises(undrift.BadInputError, match=told):
        undrift.run(*PHASED.split(), word)


def test_its_private_client_is_accepted_and_sees_no_loss():
    words = [*BLOBS.split(), "model=linear", "strategy._target_=released_program.Private"]
    words += ["privacy.unit=record", "privacy.noise=1"]
    first, third = (undrift.run(*words, rounds=n).model().state_dict() for n in (1, 3))
    for name in first:
        np.testing.assert_allclose(third[name] - first[name], 2, atol=1e-5)


def test_the_python_api_reads_its_runs():
    for seed in range(2):
        run = undrift.run(*BRIER.split(), "partition=iid", rounds=20, seed=seed, out=f"api/{seed}")
    inputs, labels = blobs()["train"]
    np.save("rows.npy", inputs)
    predicted = undrift.load_run("api/1").predict(
        "rows.npy", client=None, best=False, probabilities=True
    )
    assert {"guess", "p_a", "p_b", "p_c"} <= {*predicted.columns}
    assert (predicted["guess"] == labels).mean() > 0.6
    assert run.summary["curves"]["wrong"]["x"] == [0, 1]
    assert "test_mistakes" in run.summary["constant"]
    assert not run.model(best=False).training
    comparison = undrift.compare("api", metric=None)
    assert comparison.answer in str(comparison)


def test_the_other_names_of_the_docs_exist():
    for kind, hooks in OTHER_HOOKS.items():
        assert [hook for hook in hooks.split() if not callable(getattr(kind, hook, None))] == []
    names = {"choose", "Choice", "Run", "Comparison", "check_conformance", "RunFailedError"}
    assert names <= {name for name in undrift.__all__ if getattr(undrift, name)}


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    save_file({name: values_of(undrift.run(*w.split())) for name, w in PINNED.items()}, PINS)
