from types import SimpleNamespace

import numpy as np
import pandas
import pytest
from scipy import special, stats

from task.data.examples import Examples
from task.data.signature import Column
from task.objectives.classes import Classes
from task.objectives.numbers import Numbers
from task.objectives.survival import Survival
from task.validation.assessment import assess
from task.validation.scales import Scale, share_of

BINARY = Classes(["well", "ill"], has_event=True)


def patients(rows, base=0.0, seed=0):
    random = np.random.default_rng(seed)
    linear = random.normal(size=rows)
    labels = (random.random(rows) < special.expit(base + 1.5 * linear)).astype(np.int64)
    return labels, np.column_stack([np.zeros(rows), linear]).astype(np.float32)


def assessed(labels, outputs, objective=BINARY, min_rows=1, **more):
    return assess(objective, Examples(outputs, labels, **more), outputs, min_rows)


def test_a_risk_is_assessed_as_statsmodels_and_scikit_learn_do():
    import statsmodels.api as sm
    from sklearn.metrics import roc_auc_score

    labels, outputs = patients(2000, base=-1)
    found, linear = assessed(labels, outputs).estimates, outputs[:, 1].astype(float)
    fit = sm.Logit(labels, sm.add_constant(linear)).fit(disp=0)
    assert found["auroc"].value == pytest.approx(roc_auc_score(labels, linear))
    wilson = stats.binomtest(labels.sum(), 2000).proportion_ci(method="wilson")
    assert found["observed"][:3] == pytest.approx((labels.mean(), *wilson), abs=1e-5)
    assert found["expected"].value == pytest.approx(special.expit(linear).mean())
    assert found["slope"].value == pytest.approx(fit.params[1])
    assert found["slope"].variance ** 0.5 == pytest.approx(fit.bse[1], rel=0.25)


def test_survival_is_assessed_as_lifelines_does():
    from lifelines import CoxPHFitter, KaplanMeierFitter

    random = np.random.default_rng(0)
    linear = random.normal(size=300)
    times, ends = random.exponential(np.exp(-linear)), random.uniform(0, 4, 300)
    labels = np.column_stack([times < ends, np.minimum(times, ends)]).astype(np.float32)
    objective = Survival(targets=[Column(name="died", mean=1), Column(name="t", mean=1, sd=1)])
    objective.task = SimpleNamespace(risk_by=[1.5])
    outputs = np.outer(linear / 2, [1, 0, 0, 0]).astype(np.float32)
    found, risks = assessed(labels, outputs, objective).estimates, objective.columns(outputs)

    alive = KaplanMeierFitter().fit(labels[:, 1], labels[:, 0]).predict(1.5)
    table = {"t": labels[:, 1].clip(max=1.5), "died": labels[:, 0] * (labels[:, 1] <= 1.5)}
    table["x"] = np.log(-np.log1p(-risks["risk_by_1.5"]))
    cox = CoxPHFitter().fit(pandas.DataFrame(table), "t", "died")
    assert found["observed"].value == pytest.approx(1 - alive)
    assert found["slope"].value == pytest.approx(cox.params_["x"], rel=1e-3)
    objective.task.risk_by = [50]  # to which no one was followed
    labels[labels[:, 1].argmax(), 0] = 0
    assert "observed" not in assessed(labels, outputs, objective).estimates


def test_a_mean_of_few_rows_gets_students_interval_in_the_datas_units():
    values = np.array([1.0, 2, 4, 5, 7, 8])
    objective = Numbers(targets=[Column(name="y", count=9, mean=10, sd=2)], standardize=True)
    labels = objective.encode(values[:, None])
    found = assessed(labels, objective.encode(values[:, None] / 2), objective).estimates
    exact = stats.ttest_1samp(values, 0).confidence_interval()
    assert found["observed"][:3] == pytest.approx((4.5, exact.low, exact.high))
    assert (found["expected"].value, found["slope"].value) == pytest.approx((2.25, 2))


def test_a_perfect_score_has_an_interval_and_no_slope():
    labels = np.repeat([0, 1], [30, 10])
    found = assessed(labels, np.outer(labels + np.arange(40) / 99 - 0.7, [0, 1]).astype("f4"))
    for name, count in (("accuracy", 40), ("sensitivity", 10), ("specificity", 30)):
        wilson = stats.binomtest(count, count).proportion_ci(method="wilson")
        assert found.estimates[name][:3] == pytest.approx((1, wilson.low, 1), abs=1e-4)
    assert "slope" not in found.estimates


def test_a_class_that_is_never_predicted_leaves_balanced_accuracy_in_doubt():
    labels, outputs = np.repeat([0, 1], [190, 10]), patients(200)[1] - np.float32([0, 9])
    found = assessed(labels, outputs).estimates["balanced_accuracy"]
    # A sensitivity of 0.25 gives no hit in 10 more than once in 20 times.
    assert (found.value, found.high > (1 + 0.25) / 2) == (0.5, True)


def test_rows_of_one_person_count_once():
    labels, outputs = patients(40)
    people = np.arange(40).repeat(9)
    once = assessed(labels, outputs).estimates
    repeated = assessed(labels[people], outputs[people], groups=people).estimates
    assert repeated["auroc"] == pytest.approx(once["auroc"])


@pytest.mark.parametrize("seed", range(4))
def test_no_bin_of_a_curve_has_a_small_cell(seed):
    labels, outputs = patients(400, base=-2, seed=seed)
    rows, _, observed = assessed(labels, outputs, min_rows=5).curve.T
    cells = np.concatenate([rows * observed, rows * (1 - observed)]).round()
    assert len(rows) > 1
    assert not ((cells > 0) & (cells < 5)).any()
    assert (rows.sum(), rows @ observed) == pytest.approx((400, labels.sum()))


def test_a_small_class_withholds_what_would_count_it():
    labels, outputs = np.repeat([0, 1], [47, 3]), patients(50)[1] - np.float32([0, 9])
    found = assessed(labels, outputs, min_rows=5)
    assert ({*found.estimates}, len(found.curve), found.is_partial) == ({"loss", "brier"}, 0, True)
    assert assessed(labels[:4], outputs[:4], min_rows=5).rows == 0


@pytest.mark.parametrize("scale", Scale)
def test_a_scale_keeps_an_interval_within_the_scores_range(scale):
    assert scale.back(scale.forward(0.3)) == pytest.approx(0.3)
    found = scale.estimate(0.5, 1.0, 30)
    assert (found.low > 0) == (scale in (Scale.LOG, Scale.LOG_ODDS))
    assert (found.high < 1) == (scale in (Scale.LOG_UNEXPLAINED, Scale.LOG_ODDS))
    assert share_of(0.0, 20).low == 0
