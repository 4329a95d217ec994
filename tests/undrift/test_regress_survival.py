"""Cox's model and Kaplan-Meier curves, against lifelines and sums written out by hand."""

import numpy as np
import pandas as pd
import pytest
from federated import without_network
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from test_regress import deployed
from trials import assert_matches, regress, trial, write_sites

from task.regression.cox import PartialLikelihood, RiskSets
from task.regression.life_table import Curve, Intervals, coarsened, support_of
from undrift.studies.regress import curves

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")
FORMULA = "Surv(days, died) ~ age + arm"


def cox(table, formula="age + arm", strata=("site",), **more):
    precise = {"precision": 1e-13, "r_precision": 1e-16, "step_size": 1}
    return CoxPHFitter().fit(
        table, "days", "died", formula=formula, strata=[*strata], fit_options=precise, **more
    )


@pytest.mark.parametrize("way", ["simulated", "deployed", "masked"])
def test_ties_times_of_zero_and_a_site_without_events(way):
    table = trial((150, 130, 120, 30))
    table.loc[table.site == "h03", "died"] = 0
    assert ((table.days == 0) & (table.died == 1)).sum() > 5
    if way == "deployed":
        with without_network(deployed(table)):
            found = regress(FORMULA, federation="fed", by="arm")
    else:
        write_sites(table)
        found = regress(
            FORMULA, f"privacy.secure_aggregation={way == 'masked'}", by="arm", min_rows=5
        )
    oracle = cox(table)
    assert_matches(found, oracle.params_, oracle.standard_errors_)
    np.testing.assert_allclose(
        found.coefficients.hazard_ratio_low, oracle.summary["exp(coef) lower 95%"], rtol=1e-6
    )
    told, treated = found.summary["curves"], table[table.arm == "Drug"]
    curve = told["groups"]["arm=Drug"]
    exact = KaplanMeierFitter().fit(treated.days, treated.died).predict(curve["times"][1:])
    np.testing.assert_allclose(curve["survival"][1:], exact, atol=0.01)
    assert (curve["at_risk"][0], len(curve["times"]) > 5) == (len(treated), True)
    assert bool(told["sites"]) == (way != "masked")
    for own in told["sites"].values():
        assert not {*-np.diff(own["at_risk"]), *own["at_risk"]} & {1, 2, 3, 4}


def test_strata_named_events_and_clusters_are_lifelines():
    table = trial().assign(patient=lambda t: 1000 + t.index // 2)
    table["days"] += np.arange(len(table)) / 512  # lifelines' sandwich does not allow for ties
    write_sites(table.assign(died=table.died.map({0: "Alive", 1: "Dead"})))
    oracle = cox(table, strata=("site", "stage"), cluster_col="patient")
    found = regress(f"{FORMULA} + strata(stage)", "task.id=patient")
    assert_matches(found, oracle.params_, oracle.standard_errors_)


def test_a_term_whose_patients_all_survive_is_separated():
    table = trial()
    write_sites(table := table.assign(mild=1 * ((table.died == 0) & (table.index % 2 == 0))))
    found, oracle = regress(f"{FORMULA} + mild"), cox(table[table.mild == 0])
    assert found.coefficients.note[2].startswith("separated")
    np.testing.assert_allclose(found.coefficients.coefficient[:2], oracle.params_, atol=1e-6)
    assert [test["freedom"] for test in found.summary["proportional_hazards"]] == [1, 1, 2]


def efron_by_hand(table, inputs, coefficients):
    """Yield each event's time, its residual and its risk set's covariance."""
    hazards = np.exp(inputs @ coefficients)
    for time in np.unique(table.days[table.died == 1]):
        is_tied = ((table.days == time) & (table.died == 1)).to_numpy()
        for rank, row in enumerate(np.flatnonzero(is_tied)):
            weights = (
                hazards * (table.days >= time).to_numpy() * (1 - is_tied * rank / is_tied.sum())
            )
            mean = np.average(inputs, 0, weights)
            yield time, inputs[row] - mean, np.cov(inputs.T, aweights=weights, ddof=0)


def test_the_test_of_proportional_hazards_is_the_score_test_of_a_trend():
    table = trial((300,))
    is_late = (table.arm == "Drug") & (table.days > 8)
    table.loc[is_late, "days"] = 8 + (table.days[is_late] - 8) // 6  # the drug stops working
    table.to_csv("t.csv", index=False)
    found = regress(FORMULA, "task.path=t.csv")
    inputs = np.c_[table.age, table.arm == "Placebo"]
    times, residuals, spreads = zip(
        *efron_by_hand(table, inputs, found.coefficients.coefficient.to_numpy()), strict=True
    )
    clock = (
        1
        - KaplanMeierFitter().fit(table.days + 1, table.died).predict(np.add(times, 0.5)).to_numpy()
    )
    blocks = [[np.tensordot(clock ** (a + b), spreads, 1) for b in (0, 1)] for a in (0, 1)]
    information, scores = np.block(blocks), np.r_[0, 0, clock @ np.array(residuals)]
    expected = [
        scores[used] @ np.linalg.solve(information[np.ix_(used, used)], scores[used])
        for used in ([0, 1, 2], [0, 1, 3], [0, 1, 2, 3])
    ]
    age, arm, both = found.summary["proportional_hazards"]
    assert [age["chi_squared"], arm["chi_squared"], both["chi_squared"]] == pytest.approx(
        expected, rel=1e-5
    )
    assert (
        age["p_value"] > 0.05,
        arm["p_value"] < 0.01,
        "changes with time for arm" in str(found),
    ) == (True, True, True)

    curve = found.summary["curves"]["groups"]["all"]  # one table has no threshold, so it is exact
    exact = KaplanMeierFitter().fit(table.days, table.died, timeline=curve["times"][1:])
    np.testing.assert_allclose(
        curve["survival"][1:], exact.survival_function_.iloc[:, 0], atol=1e-12
    )
    np.testing.assert_allclose(
        curve["low"][1:4], exact.confidence_interval_.iloc[:3, 0], atol=0.002
    )
    assert curve["at_risk"][1:] == [(table.days > time).sum() for time in curve["times"][1:]]


def test_with_ties_the_rows_scores_add_up_to_the_gradient():
    table = trial((80,)).sort_values("days", ascending=False)
    inputs, coefficients = np.c_[table.age - 65, table.crp], np.array([0.03, -0.02])
    sets = RiskSets(table.days.to_numpy(), table.died.to_numpy())
    scores = PartialLikelihood.at(sets, inputs, inputs @ coefficients[:, None]).scores()
    expected = -sum(residual for _, residual, _ in efron_by_hand(table, inputs, coefficients))
    np.testing.assert_allclose(scores.sum(0), expected)


def test_two_sites_pool_their_curves_at_the_times_that_both_tell():
    table = write_sites(trial((400, 300)).assign(died=1))
    curve = regress(FORMULA, by="age > 65", min_rows=5).summary["curves"]["groups"]["age > 65"]
    days = table.days[table.age > 65]
    assert len(curve["times"]) > 5
    assert curve["survival"][1:] == pytest.approx([(days > t).mean() for t in curve["times"][1:]])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 900), st.floats(0, 1), st.integers(0, 99))
def test_no_count_of_a_coarse_table_is_small_and_its_curve_stays_true(rows, share, seed):
    random, grid = np.random.default_rng(seed), np.arange(1.0, 31)
    times, events = random.exponential(10, rows).round(), 1.0 * (random.random(rows) < share)
    told = coarsened(Intervals.of(times, events, grid), support_of(times, events, None, grid) / 5)
    curve = Curve.of(told, grid)
    assert not {
        *told[1:3].ravel(),
        *curve.at_risk,
        events.sum() - told[1].sum() if told.any() else 0,
    } & {1, 2, 3, 4}
    counts = pd.DataFrame({"gone": 1, "died": events}).groupby(times).sum()
    exact = (1 - counts.died / counts.gone[::-1].cumsum()[::-1]).cumprod()
    expected = [exact[:time].min() if time >= times.min() else 1 for time in curve.times[1:]]
    np.testing.assert_allclose(curve.survival[1:], expected, atol=0.01)


def test_a_formula_with_no_terms_gives_the_curves_alone():
    table = write_sites(trial())
    found = regress("Surv(days, died) ~ 1", by="ill", robust=True)
    groups = found.summary["curves"]["groups"]
    assert {name: curve["at_risk"][0] for name, curve in groups.items()} == {
        f"ill={n}": (table.ill == n).sum() for n in (0, 1)
    }
    assert found.coefficients.empty


def test_the_times_of_a_group_with_few_events_never_reach_the_server(monkeypatch):
    table, seen = trial(), []
    table["rare"] = 1 * ((table.died == 0) & (table.index % 3 == 0))
    table.loc[table.index[table.died == 1][[0, -1]], "rare"] = 1
    write_sites(table)
    joined = curves._joined
    monkeypatch.setattr(curves, "_joined", lambda *sums: seen.append(sums) or joined(*sums))
    found = regress("Surv(days, died) ~ age", by="rare > 0", min_rows=5)
    assert [[np.isnan(sums).all() for sums in group] for group in seen] == [[0, 0], [1, 0]]
    assert [*found.summary["curves"]["groups"]] == ["not rare > 0"]
