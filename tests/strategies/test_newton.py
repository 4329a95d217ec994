"""`strategy=newton`, against scikit-learn and SciPy on the pooled rows."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import REPOSITORY, metrics_of, run_on
from safetensors.numpy import load_file
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import undrift
from undrift.engines.local import LocalGrid

NEWTON = "strategy=newton model=linear task=table task.path=d task.validation=0 clients=3"
RANDOM = np.random.default_rng(0)
AGE, DOSE, NOISE = RANDOM.normal([60, 0, 0], [10, 1, 1], (150, 3)).round(2).T
WARD = RANDOM.choice(["a", "b", "c"], 150)
SIGNAL = 0.08 * (AGE - 60) + (WARD == "b") + 1.5 * NOISE


def write(folder="d", rows=slice(None), **columns):
    Path(folder).mkdir()
    table = pd.DataFrame(columns)[rows]
    table[: (cut := len(table) * 4 // 5)].to_csv(f"{folder}/train.csv", index=False)
    table[cut:].to_csv(f"{folder}/test.csv", index=False)


def table():
    return pd.read_csv("r/coefficients.csv").set_index("term")


@pytest.mark.parametrize("way", ["simulated", "masked", "sites"])
def test_logistic_regression_is_the_pooled_fit_with_its_odds_ratios(way):
    columns, grid = {"age": AGE, "=ward": WARD, "label": 1 * (SIGNAL > 0)}, None
    write(**columns)
    if way == "sites":  # of which one has no events, and one lacks a ward
        for n, rows in enumerate(
            [SIGNAL < -1, (SIGNAL >= -1) & (WARD != "a"), (SIGNAL >= -1) & (WARD == "a")]
        ):
            write(str(n), rows, **columns)
        grid = LocalGrid([{"partition-id": n, "state": f"s{n}", "data": str(n)} for n in range(3)])
    masked = f"privacy.secure_aggregation={way == 'masked'}"
    summary = run_on(f"{NEWTON} {masked} out=r", grid)
    design = np.c_[np.ones(150), AGE, WARD == "b", WARD == "c"]
    oracle = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    fitted = oracle.fit(design, columns["label"]).coef_[0]
    chances = expit(design @ fitted)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * chances * (1 - chances) @ design)))
    found = table()
    assert (summary["reason"], summary["rounds"] < 7) == ("converged", True)
    assert list(found.index) == ["(intercept)", "age", "'=ward=b", "'=ward=c"]
    np.testing.assert_allclose(found.coefficient, fitted, atol=1e-5)
    np.testing.assert_allclose(found.std_error, errors, rtol=1e-5)
    np.testing.assert_allclose(found.odds_ratio_high, np.exp(fitted + 1.959964 * errors), rtol=1e-4)
    np.testing.assert_allclose(found.p_value, stats.chi2(1).sf((fitted / errors) ** 2), rtol=1e-3)
    if way != "sites":  # the model has not seen the test rows
        chances = oracle.fit(design[:120], columns["label"][:120]).predict_proba(design[120:])
        losses = -np.log(chances[np.arange(30), columns["label"][120:]])
        assert summary["test_loss"] == pytest.approx(losses.mean(), abs=1e-6)


def test_linear_regression_takes_one_round_and_leaves_out_collinear_columns(caplog):
    write(age=AGE, months=12 * AGE + 3, same=np.ones(150), label=100 + 7 * SIGNAL)
    assert run_on(f"{NEWTON} task.target=number out=r")["rounds"] == 1
    oracle, found = stats.linregress(AGE, 100 + 7 * SIGNAL), table()
    reach = stats.t(148).ppf(0.975) * oracle.stderr
    np.testing.assert_allclose(
        [*found.coefficient[:2], *found.std_error[:2], found.low["age"], found.p_value["age"]],
        [
            oracle.intercept,
            oracle.slope,
            oracle.intercept_stderr,
            oracle.stderr,
            oracle.slope - reach,
            oracle.pvalue,
        ],
        rtol=1e-4,
    )
    assert found.coefficient[2:].isna().all()
    assert "collinear with earlier terms: months, same" in caplog.text


@pytest.mark.parametrize(("classes", "weights"), [(3, "none"), (2, "balanced")])
def test_a_penalty_is_scikit_learns_and_a_resume_changes_nothing(classes, weights):
    labels, inputs = np.digitize(SIGNAL, [1, 2][: classes - 1]), np.c_[DOSE, NOISE, NOISE]
    write(a=DOSE, b=NOISE, c=NOISE, label=labels)
    settings = f"{NEWTON} task.standardize=false strategy.penalty=4 local.class_weights={weights}"
    run_on(f"{settings} rounds=2 out=r")
    assert table().note.str.contains("not converged").all()
    assert run_on("resume=r rounds=20")["weights_sha256"] == run_on(settings)["weights_sha256"]
    oracle = LogisticRegression(C=1 / 4, class_weight=None if classes == 3 else weights, tol=1e-10)
    fitted = oracle.fit(inputs[:120], labels[:120]).coef_
    expected = fitted[1:] - fitted[0] if classes == 3 else fitted
    np.testing.assert_allclose(load_file("r/model.safetensors")["weight"][1:], expected, atol=1e-5)
    assert table().low.isna().all() == (weights == "balanced")


def test_a_separating_term_is_named_and_the_others_keep_their_fit(caplog):
    labels, ward = 1 * (SIGNAL > 0), np.where((SIGNAL > 0) & (WARD == "c"), None, "a")
    write(age=AGE, ward=ward, label=labels)
    run_on(f"{NEWTON} task.indicators=ward out=r")
    rest = ward == "a"
    oracle = LogisticRegression(C=np.inf, tol=1e-10).fit(AGE[rest, None] - 60, labels[rest])
    assert table().coefficient["age"] == pytest.approx(oracle.coef_.item(), abs=1e-4)
    assert table().coefficient.isna().tolist() == [False, False, True]
    assert "no finite estimate: ward missing. strategy.penalty" in caplog.text


def test_wholly_separable_rows_end_with_a_message(caplog):
    write(dose=np.sign(DOSE) + DOSE, label=1 * (DOSE > 0))
    assert run_on(f"{NEWTON} clients=1 task.accept=dose out=r")["test_accuracy"] == 1
    assert "no finite estimate: (intercept), dose" in caplog.text


def test_a_users_loss_is_fitted_with_halved_steps():
    sys.path.append(str(REPOSITORY / "examples"))
    counts = np.random.default_rng(0).poisson(np.exp(5 + DOSE))  # the first step overflows
    write(dose=DOSE, label=counts)
    run_on(f"{NEWTON} clients=1 task.target=counts.Poisson out=r")
    oracle = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10).fit(
        DOSE[:, None], counts
    )
    np.testing.assert_allclose(table().coefficient, [oracle.intercept_, *oracle.coef_], atol=1e-5)
    assert (np.diff([line["train_loss"] for line in metrics_of("r")]) <= 1e-9).all()


SITE = np.repeat([*"wxyz"], [50, 45, 45, 10])
BY_SITE = (
    "task=table task.sites=s strategy=newton model=linear site_effect=intercept policy.min_rows=1"
)


def write_sites(labels):
    Path("s").mkdir()
    for name, rows in pd.DataFrame({"dose": DOSE, "label": labels}).groupby(SITE):
        rows.to_csv(f"s/{name}.csv", index=False)
    return np.c_[DOSE, SITE[:, None] == [*"wxyz"]]


def test_a_site_without_events_has_its_own_intercept_and_moves_no_other_term(caplog):
    labels = np.where(SITE == "z", 0, SIGNAL + DOSE + 2 * (SITE == "x") > 0)
    design, new = write_sites(labels), pd.DataFrame({"dose": [0.0, 1.0]})
    run = undrift.run(*BY_SITE.split(), holdout=False, out="r")
    oracle = sm.Logit(labels[:140], design[:140, :4]).fit(disp=0)
    found = table().loc["dose"]
    assert [found.coefficient, found.std_error] == pytest.approx(
        [oracle.params[0], oracle.bse[0]], abs=1e-6
    )
    assert table().note["(intercept)"] == "each site has its own"
    assert "Left out" not in caplog.text
    slope, *intercepts = oracle.params
    for site, intercept in [
        ("x", intercepts[1]),
        (None, np.average(intercepts, weights=[50, 45, 45])),
    ]:
        risks = run.predict(new, "task.positive=1", client=site).risk
        np.testing.assert_allclose(risks, expit(intercept + slope * new.dose), atol=1e-5)
    assert 0.01 < run.predict(new, "task.positive=1", client="z").risk[0] < 0.3


def test_a_sites_intercept_is_exported_and_the_table_is_of_every_row(cli, caplog):
    import onnxruntime

    design = write_sites(labels := 100 + 7 * SIGNAL + 30 * (SITE == "x"))
    status, printed = cli("run", *BY_SITE.split(), "task.target=number", "out=r")
    assert (status, "best" in printed, "of all 150 rows" in printed) == (0, False, True)
    oracle, found = sm.OLS(labels, design).fit(), table().loc["dose"]
    assert [found.coefficient, found.std_error] == pytest.approx(
        [oracle.params[0], oracle.bse[0]], abs=1e-6
    )
    assert cli("export", "r", "x.onnx", "--site", "x")[0] == 0
    [[exported], *_] = onnxruntime.InferenceSession("x.onnx").run(
        None, {"dose": np.zeros(1, np.float32)}
    )
    assert exported == pytest.approx(oracle.params[2], abs=3)
    assert abs(exported - oracle.params[1]) > 20


def test_a_penalty_draws_sites_intercepts_together_as_it_would_their_columns():
    design = write_sites(labels := np.digitize(SIGNAL + 2 * (SITE == "x"), [0, 2]))
    settings = "holdout=false task.standardize=false strategy.penalty=2 out=r"
    run = undrift.run(*BY_SITE.split(), *settings.split())
    oracle = LogisticRegression(C=1 / 2, tol=1e-10, max_iter=1000).fit(design, labels)
    found = run.predict(pd.DataFrame({"dose": DOSE[50:55]}), client="x", probabilities=True)
    expected = oracle.predict_proba(design[50:55])
    np.testing.assert_allclose(found[[f"probability_{n}" for n in range(3)]], expected, atol=1e-5)


def test_other_strategies_refuse_a_site_effect(cli):
    status, printed = cli("run", "site_effect=intercept")
    assert (status, "that is for strategy=newton" in printed) == (2, True)
