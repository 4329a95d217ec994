"""Adapting to a client's rows must not harm it, and its scores must not flatter it."""

import io
import re

import numpy as np
import pandas
import pytest
from helpers import half_squared_error, one_weight, quadratic, run_on, with_loss
from scipy import special

from conf.compose import compose
from task.adaptation import Adaptation
from task.data.examples import Examples
from task.training.trainer import Trainer


def adapted(stride, training, validation, objective=None):
    """Adapt a model that predicts its one weight, 0, by attempts that reach `share * stride`."""
    trainer = Trainer(one_weight(), compose([]).local, objective or with_loss(half_squared_error))

    def attempt(share):
        return trainer.initial._replace(trainable=np.float32([share * stride]))

    rows = Examples(np.ones((len(validation), 1), np.float32), np.float32(validation))
    return Adaptation(trainer, trainer.initial, attempt, quadratic(1, training), rows)


@pytest.mark.parametrize(
    ("stride", "validation", "weight"),
    [
        (1, [1], 1),
        (1, [], 1),
        (16, [], 1),  # 16 and 4 are worse on the training rows
        (1, [0.2], 0.25),
        (1, [-1], 0),
        (-1, [-1], 0),
    ],
)
def test_the_highest_harmless_rate_is_taken(stride, validation, weight):
    assert adapted(stride, 1, validation).weights.trainable == [weight]


def test_a_lower_loss_does_not_excuse_passing_the_observed_mean():
    objective = with_loss(half_squared_error)
    assert adapted(1.5, 1, [], objective).weights.trainable == [1.5]
    type(objective).regression_targets = staticmethod(lambda labels: labels)
    assert adapted(1.5, 1, [], objective).weights.trainable == [1.5 / 4]


def test_no_validation_row_is_predicted_by_a_model_that_it_helped_to_pick():
    adaptation = adapted(1, 1, [3, -1])
    assert adaptation.weights.trainable == [1]
    assert adaptation.validation_outputs().ravel().tolist() == [0, 1]


def test_fine_tuning_does_not_wreck_a_solved_head():
    given = "model=mlp refit=ridge clients=5 rounds=5 eval_every=5"
    plain, unchecked, checked = (
        run_on(f"{given} {more}")
        for more in ("", "personal.finetune=true personal.checked=false", "personal.finetune=true")
    )
    assert unchecked["personal_accuracy"] < plain["personal_accuracy"] - 0.1
    assert checked["personal_accuracy"] > plain["personal_accuracy"] - 0.015
    assert checked.get("personal_slowed", 0) + checked.get("personal_unadapted", 0) == 5


def write_patients(path, rate, seed, rows=200):
    random = np.random.default_rng(seed)
    table = pandas.DataFrame(random.choice([*"ab"], (rows, 40), p=[0.2, 0.8])).add_prefix("x")
    table["y"] = (random.permutation(rows) < rate * rows).astype(int)
    table.to_csv(path, index=False)


@pytest.mark.parametrize("seed", range(3))
def test_personalize_does_not_overshoot_the_mean_risk(cli, seed):
    write_patients("all.csv", 0.7, seed)
    write_patients("mine.csv", 0.4, seed + 10)
    run_on(
        f"task=table task.path=all.csv task.label=y clients=2 partition=iid rounds=2 seed={seed} out=r"
    )
    status, printed = cli("personalize", "r", "mine.csv")
    observed, before, after = map(float, re.findall(r"([\d.]+)%", printed))
    assert (status, observed) == (0, 40)
    assert observed - 2.5 < after < before
    assert re.search(r"accuracy on 40 held-out examples +0\.\d+ +0\.\d+", printed)


@pytest.mark.parametrize(
    ("trained", "asked"),
    [
        ("rounds=2", ["site_effect=intercept"]),
        ("model=linear strategy=newton strategy.penalty=1 site_effect=intercept", []),
    ],
)
def test_a_new_sites_intercept_gives_its_observed_risk_and_changes_nothing_else(
    cli, trained, asked
):
    write_patients("all.csv", 0.7, 0)
    write_patients("mine.csv", 0.4, 1)
    run_on(f"task=table task.path=all.csv task.label=y clients=2 partition=iid {trained} out=r")
    status, printed = cli("personalize", "r", "mine.csv", "out=mine", *asked)
    assert (status, "intercept to 200 examples" in printed) == (0, True), printed
    before, after = (
        pandas.read_csv(
            io.StringIO(cli("predict", run, "mine.csv", "--probabilities")[1]), nrows=200
        )["probability_1"]
        for run in ("r", "mine")
    )
    assert (before.mean() > 0.6, after.mean()) == (True, pytest.approx(0.4, abs=1e-4))
    assert np.ptp(special.logit(after) - special.logit(before)) < 0.01


def test_personalize_gives_no_score_from_a_few_rows(cli):
    write_patients("all.csv", 0.5, 0)
    write_patients("mine.csv", 0.25, 1, rows=12)
    run_on("task=table task.path=all.csv task.label=y clients=2 partition=iid rounds=1 out=r")
    printed = cli("personalize", "r", "mine.csv")[1]
    assert ("12 examples" in printed, "no score" in printed, "accuracy" in printed) == (
        True,
        True,
        False,
    )
