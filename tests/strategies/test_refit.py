"""`refit=ridge`, against scikit-learn on the pooled rows."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Toy, data_for, metrics_of, odd_and_even_sites, run_on, write_digits
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import undrift
from strategies.parts import ridge
from strategies.queries import ridge as queries
from task.data.examples import Examples
from task.objectives.classes import SCALES
from undrift.engines.local import LocalGrid

MLP = "model=mlp model.hidden=12 clients=3 local.steps=2 refit=ridge"


def sums_of(inputs, targets, weights, cuts=()):
    parts = zip(
        *(torch.tensor(a).tensor_split(cuts) for a in (inputs, targets, weights)), strict=True
    )
    each = [queries.sums_of([part], inputs.shape[1], targets.shape[1]) for part in parts]
    return {name: sum(sums[name] for sums in each) for name in each[0]}


@settings(max_examples=15)
@given(st.integers(3, 30), st.integers(1, 12), st.booleans(), st.lists(st.integers(0, 30)))
def test_any_split_gives_scikit_learns_ridge(rows, width, has_bias, cuts):
    random = np.random.default_rng(rows)
    inputs, targets = random.normal(3, 1, (rows, width)), random.normal(size=(rows, 2))
    weights = random.uniform(0.5, 2, rows)
    found = ridge.solve(sums_of(inputs, targets, weights, sorted(cuts)), 0.3, has_bias)
    oracle = Ridge(0.3, fit_intercept=has_bias).fit(inputs, targets, weights)
    np.testing.assert_allclose(found.rows[:-1], oracle.coef_.T, atol=1e-9)
    np.testing.assert_allclose(found.rows[-1], oracle.intercept_, atol=1e-9)


@pytest.mark.parametrize("width", [5, 60])
def test_the_penalty_is_the_best_by_generalised_cross_validation(width):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(40, width))
    targets = inputs[:, :1] + random.normal(size=(40, 1))
    centred = inputs - inputs.mean(0)

    def error(penalty):
        hat = centred @ np.linalg.solve(centred.T @ centred + penalty * np.eye(width), centred.T)
        hat += 1 / 40
        return np.square(targets - hat @ targets).sum() / (1 - hat.trace() / 40) ** 2

    found = ridge.solve(sums_of(inputs, targets, np.ones(40)), None, True)
    assert error(found.penalty) < min(error(found.penalty * f) for f in (0.1, 10**-0.25, 10**0.25))
    assert found.explained == pytest.approx(1 - error(found.penalty) / (40 * targets.var()))


@pytest.mark.parametrize(
    "split",
    ["clients=7 partition.alpha=0.05 fraction=0.3", "clients=3 privacy.secure_aggregation=true"],
)
def test_one_shot_is_the_pooled_ridge_and_is_calibrated(split):
    summary = run_on(f"refit=ridge refit.penalty=2 rounds=0 {split} out=r")
    train = data_for().train.take()
    oracle = Ridge(2).fit(train.inputs.astype(float), np.eye(10)[train.labels])
    assert summary["refit"] == {"rows": len(train), "penalty": 2, "scale": 16}
    np.testing.assert_allclose(
        load_file("r/model.safetensors")["weight"], 16 * oracle.coef_, atol=1e-5
    )
    assert summary["test_calibration_error"] < 0.03


def refitted(model, objective, inputs, labels, held_out=None):
    toy = Toy(
        "refit=ridge refit.penalty=1e-3", [Examples(inputs.astype(np.float32), labels)], model
    )
    toy.trainer.objective, context = objective, toy.make_client(0).context
    site = SimpleNamespace(
        trainer=toy.trainer,
        examples=context.examples,
        held_out={"val": held_out or context.examples.select(np.arange(0))},
        weights=(start := toy.strategy.weights),
        batches=lambda rows: toy.trainer.batches(start, rows),
    )
    toy.strategy.coordinator.refit.after(SimpleNamespace(sum=lambda q, **_: q.compute(site)))
    return toy.trainer.predict(
        toy.strategy.weights, context.examples
    ), toy.strategy.coordinator.refit


@pytest.mark.parametrize(("outputs", "weights"), [(2, None), (1, None), (2, "balanced")])
def test_the_risk_of_a_rare_event_is_that_of_logistic_regression(outputs, weights):
    random, objective = np.random.default_rng(0), undrift.Classes("ab")
    labels = (random.random(4000) < 0.05).astype(np.int64)
    inputs = random.normal(size=(4000, 2)) + labels[:, None] * [1.5, -0.5]
    if weights:
        objective.balance(np.bincount(labels))
    logits, _ = refitted(nn.Linear(2, outputs), objective, inputs, labels)
    oracle = LogisticRegression(C=1e6, class_weight=weights).fit(inputs, labels)
    assert np.abs(expit(logits @ [-1, 1]) - oracle.predict_proba(inputs)[:, 1]).mean() < 0.01


def test_rows_that_wide_features_fit_by_chance_earn_no_confidence():
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(120, 80)), np.arange(120) % 2
    _, part = refitted(nn.Linear(80, 2), undrift.Classes("ab"), inputs, labels)
    assert part.summary["scale"] == SCALES[0]


def test_enough_validation_rows_decide_the_scale():
    inputs, labels = np.arange(500)[:, None] % 2, np.arange(500) % 2
    noisy = Examples(inputs.astype(np.float32), np.where(np.arange(500) % 5, labels, 1 - labels))
    chances = [
        expit(
            refitted(nn.Linear(1, 2), undrift.Classes("ab"), inputs, labels, rows)[0][1] @ [-1, 1]
        )
        for rows in (noisy.select(np.arange(499)), noisy)
    ]
    assert chances == [pytest.approx(0.9995, abs=4e-4), pytest.approx(0.8, abs=0.02)]


def test_each_place_of_a_sequence_is_a_row_and_padding_is_not():
    class Tagged(undrift.Numbers):
        def row_weights(self, labels):
            return labels[..., 0] != -100

    inputs = np.random.default_rng(0).normal(size=(20, 4, 3))
    labels = (inputs @ [[1], [2], [3]] + 4).astype(np.float32)
    labels[::2, 3] = -100
    outputs, _ = refitted(nn.Linear(3, 1), Tagged("y"), inputs, labels)
    np.testing.assert_allclose(outputs, inputs @ [[1], [2], [3]] + 4, atol=1e-3)


def test_a_resume_goes_on_from_the_model_as_trained_and_the_rest_uses_the_refit(cli):
    whole, plain = run_on(f"{MLP} rounds=2 out=whole"), run_on(f"{MLP} rounds=2 refit=none")
    run_on(f"{MLP} rounds=1 out=r")
    assert run_on("resume=r rounds=2") | {"seconds": 0} == whole | {"seconds": 0}
    assert metrics_of("r")[-1]["test_loss"] == plain["test_loss"] > 2 > whole["test_loss"]
    write_digits("own.csv", lambda row, _: row < 9)
    cli("personalize", "r", "own.csv", "personal.lr=1e-9", "personal.epochs=1")
    heads = [load_file(f"{r}/model.safetensors")["2.weight"] for r in ("r", "r/personal/own")]
    np.testing.assert_allclose(*heads, atol=1e-6)
    assert "without" not in cli("predict", "r", "own.csv", "--best")[1]


def test_predict_says_when_its_model_lacks_the_refit(cli):
    def interrupt(config, record):
        raise KeyboardInterrupt

    write_digits("own.csv", lambda row, _: row < 2)
    with pytest.raises(KeyboardInterrupt):
        run_on(f"{MLP} refit.penalty=1e12 partition=iid rounds=3 out=r", observers=[interrupt])
    assert "without the refit; to end the run here" in cli("predict", "r", "own.csv")[1]
    summary = run_on("refit=ridge refit.penalty=1e12 clients=2 rounds=1 out=worse")
    assert summary["best"]["as_trained"]
    assert summary["best"]["val_loss"] == metrics_of("worse")[0]["val_loss"] < summary["val_loss"]
    assert "without the refit" in cli("predict", "worse", "own.csv", "--best")[1]


@pytest.mark.parametrize("strategy", ["fedavg", "fedhb_mixture personal.epochs=1"])
def test_training_starts_from_a_good_head_and_keeps_it(strategy):
    run_on(
        f"{MLP} model.hidden=48 refit.when=before local.lr=0.01 rounds=1 strategy={strategy} out=r"
    )
    assert metrics_of("r")[0]["test_accuracy"] > 0.8
    assert np.linalg.norm(load_file("r/model.safetensors")["2.weight"], 2) < 5.1


def test_every_network_of_a_mixture_is_refitted():
    summary = run_on(f"{MLP} rounds=0 strategy=fedhb_mixture personal.epochs=1")
    assert summary["test_accuracy"] > 0.65


def test_sites_that_keep_their_data_and_their_statistics_are_refitted():
    settings = "refit=ridge rounds=1 model._target_=own_code.Awkward local.own_buffers=true"
    summary = run_on(f"{settings} local.steps=3 out=r", LocalGrid(odd_and_even_sites()))
    assert summary["test_accuracy"] > 0.3 + metrics_of("r")[0]["test_accuracy"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("model._target_=own_code.Squashed", "changes or pools that afterwards"),
        ("model._target_=own_code.Awkward model.head=0", "is a BatchNorm1d"),
        ("model._target_=own_code.Awkward model.head=6", "shares its weights"),
        ("model=mlp model.hidden=8193", "can take 8,192"),
        (
            "task=table task.path=t.csv task.target=own_code.Absolute",
            "Objective.regression_targets",
        ),
    ],
)
def test_what_cannot_be_refitted_is_refused_before_training(cli, settings, reason):
    Path("t.csv").write_text("a,label\n" + "1,2\n3,5\n" * 20)
    status, printed = cli("run", "refit=ridge", *settings.split(), "out=r")
    assert (status, reason in printed, Path("r").exists()) == (2, True, False), printed


@pytest.mark.parametrize(("more", "is_warned"), [("personal.checked=false", True), ("", False)])
def test_unchecked_fine_tuning_under_a_refitted_head_is_warned_of(cli, more, is_warned):
    settings = f"model=mlp clients=2 rounds=0 refit=ridge personal.finetune=true {more}"
    assert ("can wreck the body" in cli("run", *settings.split())[1]) == is_warned
