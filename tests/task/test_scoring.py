import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from conf.compose import compose
from task.data.signature import Column, Signature
from task.objectives.classes import Classes
from task.objectives.numbers import Numbers
from task.objectives.scoring import scores_of, tally_of
from task.training.trainer import Trainer


def pooled(scoring, labels, outputs, cut):
    first, second = (
        tally_of(scoring, labels[s], outputs[s]) for s in (slice(cut), slice(cut, None))
    )
    return scores_of(scoring, {name: first[name] + second[name] for name in first})


@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 399))
def test_pooled_class_scores_are_scikit_learns(seed, classes, cut):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, 400, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    logits = (2 * random.normal(size=(400, classes)) + np.eye(classes)[labels]).astype(np.float32)
    chances, predicted = torch.tensor(logits).double().softmax(1).numpy(), logits.argmax(1)
    scores = pooled(Classes(list("abcde")[:classes]), labels, logits, cut)
    assert scores["accuracy"] == metrics.accuracy_score(labels, predicted)
    assert scores["f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert scores["loss"] == pytest.approx(metrics.log_loss(labels, chances))
    assert list(scores["recall"].values()) == list(
        metrics.recall_score(labels, predicted, average=None)
    )
    assert scores["auroc"] == pytest.approx(
        metrics.roc_auc_score(np.eye(classes)[labels], chances), abs=1e-3
    )


def test_a_class_that_never_occurs_has_no_recall_and_does_not_lower_f1():
    scores = pooled(Classes("abc"), np.array([0, 1]), np.eye(3, dtype=np.float32)[:2], 1)
    assert (scores["f1"], scores["recall"], scores["auroc"]) == (1, {"a": 1, "b": 1}, 1)


def test_pooled_number_scores_are_in_the_datas_units():
    targets, outputs = np.random.default_rng(0).normal(size=(2, 50, 1))
    scores = pooled(Numbers((), [Column(name="y", mean=7.0, sd=3.0)], True), targets, outputs, 20)
    truth, predicted = 3 * targets + 7, 3 * outputs + 7
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, predicted))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted))
    assert scores["r2"] == pytest.approx(metrics.r2_score(truth, predicted))


def test_a_constant_target_has_no_r2():
    objective = Numbers((), [Column(name="y")])
    for value in np.random.default_rng(0).normal(size=20):
        targets = np.full((1000, 1), value, np.float32)
        assert "r2" not in scores_of(objective, tally_of(objective, targets, targets + 1))


def test_balanced_weights_act_even_in_a_batch_of_one_class():
    config, signature = (
        compose(["local.class_weights=balanced"]),
        Signature(classes=["a", "b"], shape=[1]),
    )
    loss = Trainer.for_run(config.training, signature, "cpu", [90, 10]).objective.loss(
        torch.zeros(3, 2), torch.ones(3).long()
    )
    assert loss.item() == pytest.approx(5 * np.log(2))
