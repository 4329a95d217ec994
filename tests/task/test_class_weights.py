"""Class weights choose the label, and leave every probability true."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
from guarded import GuardedGrid, free_port
from helpers import REPOSITORY, run_on

import undrift
from server_app.storage.models import open_model
from task.objectives.class_weights import weights_of
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow
from undrift.inference.predict import predict

FIT = "task=table task.label=outcome model=linear strategy=newton task.validation=0"
WEIGHTED = f"{FIT} local.class_weights=balanced"
NEW = pandas.DataFrame({"exposed": np.float32([0, 1])})
RISKS = [0.05, 0.2]
STORED = REPOSITORY / "tests/stored/format-2-weighted"


def cohort(folder):
    """With one term for each group, the best fit has exactly the groups' risks."""
    rows = [(x, int(n < 100 * risk)) for x, risk in enumerate(RISKS) for n in range(100)]
    Path(folder).mkdir(parents=True)
    for name, some in (("train", rows), ("test", rows[1:-1])):
        table = pandas.DataFrame(some, columns=["exposed", "outcome"])
        table.to_csv(f"{folder}/{name}.csv", index=False)
    return folder


def predicted(folder, probabilities=True):
    return pandas.DataFrame(predict(open_model(Path(folder)), NEW, {}, probabilities).columns)


def assert_true_risks(folder):
    found = predicted(folder)
    assert [*found.label] == ["0", "1"]  # either side of the 12.5% that have the event
    np.testing.assert_allclose(found.risk, RISKS, atol=1e-5)
    np.testing.assert_allclose(found.probability_1, RISKS, atol=1e-5)
    np.testing.assert_allclose(found.probability, [0.95, 0.2], atol=1e-5)


def exported(cli, folder):
    assert cli("export", folder, "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession("model.onnx")
    answers = session.run(None, {"exposed": NEW.exposed.to_numpy()})
    Path("model.onnx").unlink()
    return dict(zip((output.name for output in session.get_outputs()), answers, strict=True))


def test_the_risk_and_its_scores_are_those_of_an_unweighted_fit(cli):
    given = f"task.path={cohort('data')} clients=2"
    plain, weighted = run_on(f"{FIT} {given}"), run_on(f"{WEIGHTED} {given} out=r")
    assert_true_risks("r")
    for score in ("test_loss", "test_brier", "test_calibration_error", "test_auroc"):
        assert weighted[score] == pytest.approx(plain[score], abs=1e-5)
    assert weighted["constant"] == plain["constant"]
    assert (plain["test_recall"]["1"], weighted["test_recall"]["1"]) == (0, pytest.approx(20 / 24))
    answers = exported(cli, "r")
    np.testing.assert_allclose(answers["probabilities"][:, 1], RISKS, atol=1e-5)
    assert answers["class"].tolist() == [0, 1]
    scored = run_on("init=r rounds=0 out=scored")
    assert scored["test_brier"] == weighted["test_brier"]
    assert_true_risks("scored")
    run_on("init=r strategy=newton out=unweighted")
    np.testing.assert_allclose(predicted("unweighted").risk, RISKS, atol=1e-5)


def test_sites_score_and_keep_the_true_risk():
    deployment = Deployment.create(Path("fed"), "127.0.0.1", free_port(), ["a", "b"], free_port())
    for client in deployment.clients():
        allow(deployment.site(client), Path(cohort(f"data/{client}")), ["policy.min_rows=1"])
    summary = run_on(f"{WEIGHTED} out=r", GuardedGrid(deployment))
    squares = 4 * 0.95**2 + 95 * 0.05**2 + 20 * 0.8**2 + 79 * 0.2**2
    assert summary["test_brier"] == pytest.approx(squares / 198, abs=1e-5)
    assert_true_risks("r")
    assert_true_risks(next(deployment.site(0).rglob("model.json")).parent)


def test_a_stored_model_gets_its_weights_from_the_label_counts(cli):
    shutil.copytree(STORED, "r")
    assert_true_risks("r")
    np.testing.assert_allclose(exported(cli, "r")["probabilities"][:, 1], RISKS, atol=1e-5)
    for copy in ("r/personal/new", "site/model", "alone"):
        Path(copy).mkdir(parents=True)
        for name in ("model.json", "model.safetensors"):
            shutil.copy(STORED / name, copy)
    Path("site/joined.json").write_text(json.dumps({"class_counts": [175, 25]}))
    assert_true_risks("r/personal/new"), assert_true_risks("site/model")
    assert [*predicted("alone", False)] == ["label", "warning"]
    assert {name: a.tolist() for name, a in exported(cli, "alone").items()} == {"class": [0, 1]}


def test_an_own_loss_that_ignores_the_weights_needs_no_correction():
    class Own(undrift.Classes):
        def loss(self, outputs, labels):
            return outputs.square().mean()

    assert weights_of(undrift.Classes("ab"), [30, 10]) == pytest.approx([2 / 3, 2])
    assert weights_of(Own("ab"), [30, 10]) == []


def test_strata_that_are_not_the_labels_change_neither_the_weights_nor_the_constant():
    words = "task._target_=released_program.blobs model=linear partition=iid rounds=1 local.class_weights=balanced"
    plain, own = (
        undrift.run(*words.split(), *more).summary
        for more in ([], ["task.target=own_strategies.TwoStrata"])
    )
    assert (own["weights_sha256"], own["constant"]) == (plain["weights_sha256"], plain["constant"])
