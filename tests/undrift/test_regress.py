"""`undrift regress`, against statsmodels on the pooled rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from federated import on_loopback, without_network
from guarded import add_lines, audit_of, federation
from trials import assert_matches, regress, trial, write_sites

import undrift
from conf.errors import BadInputError

EXACT = {"disp": 0, "tol": 1e-13, "maxiter": 100}
TERMS = ["age", "arm[T.Placebo]"]


def deployed(table):
    deployment = federation([*table.site.unique()])
    write_sites(table)
    features = [name for name in table.columns if name not in ("site", "ill", "died")]
    for client in deployment.clients():
        lists = f"policy.features = {json.dumps(features)}", 'policy.labels = ["ill", "died"]'
        add_lines(deployment.site(client), *lists)
    return deployment


@pytest.mark.parametrize("way", ["simulated", "deployed", "masked"])
def test_a_term_that_is_thin_at_one_site_is_fitted_exactly(way, caplog):
    caplog.set_level("INFO", "undrift")
    table = trial()
    table["awake"] = np.where(table.index % 9 == 0, "No", "Yes")
    table.loc[(table.site == "h02") & (table.index > 300), "awake"] = "Yes"  # which leaves two
    table.loc[[3, *range(160, 167)], "age"] = np.nan
    formula = "ill ~ age + arm + awake"
    if way == "deployed":
        with without_network(deployment := deployed(table)):
            found = regress(formula, federation="fed")
        assert "regression" in str(audit_of(deployment.site(0)))
    else:
        write_sites(table)
        found = regress(formula, f"privacy.secure_aggregation={way == 'masked'}", min_rows=5)
    oracle = smf.logit(f"{formula} + site", table).fit(**EXACT)
    assert_matches(found, oracle.params, oracle.bse, [*TERMS, "awake[T.Yes]"])
    written = pd.read_csv(found.path / "coefficients.csv")
    assert [*written.term] == ["age", "arm=Placebo", "awake=Yes"]
    np.testing.assert_allclose(
        written.odds_ratio_low, np.exp(oracle.conf_int()[0][[*TERMS, "awake[T.Yes]"]])
    )
    np.testing.assert_allclose(written.p_value[:2], oracle.pvalues[TERMS], rtol=1e-6)
    assert (found.summary["rows"], found.summary["left_out"]) == (392, 8)
    if way == "masked":
        assert (found.summary["agreement"], found.summary["missing"]) == ([], {"age": 8})
        return
    assert "at site h02, so all sites mask" in caplog.text
    assert [site["fitted"] for site in found.summary["sites"].values()] == [None, None, 120]
    assert found.summary["sites"]["h01"]["missing"] == {"age": None}  # or 8 - 7 would tell
    age, _, awake = found.summary["agreement"]
    assert ("h02" in age["sites"], "h02" in awake["sites"]) == (True, False)
    own = smf.logit(formula, table[table.site == "h01"]).fit(**EXACT)
    assert [*age["sites"]["h01"].values()] == pytest.approx([own.params.age, own.bse.age], abs=1e-7)
    assert found.summary["sites"]["h00"]["intercepts"] == pytest.approx([oracle.params.Intercept])


@pytest.mark.parametrize(
    ("formula", "named"),
    [
        ("ill ~ age + awake", "awake=No"),  # the reference
        ("ill ~ I(age > 88)", r"I\(age > 88\)"),
        ("ill ~ I(crp + 99 * (age > 88))", r"age > 88"),
        ("score ~ exp(5 * crp)", r"exp\(5 \* crp\)"),
    ],
)
def test_with_too_few_sites_to_mask_a_thin_term_is_refused_by_name(formula, named):
    table = trial((150, 130))
    write_sites(
        table.assign(awake=np.where((table.index % 9 == 0) & (table.index < 170), "No", "Yes"))
    )
    with pytest.raises(BadInputError, match=f"too few people.*{named}.*3 or more sites"):
        regress(formula, min_rows=5)


def test_a_term_that_is_thin_everywhere_is_refused():
    write_sites(table := trial())
    with pytest.raises(BadInputError, match=r"at all sites together.*I\(crp >"):
        regress(f"ill ~ age + I(crp > {table.crp.nlargest(3).iloc[-1]})", min_rows=5)


@pytest.mark.parametrize("effect", ["intercept", "none"])
def test_each_family_is_the_pooled_fit(effect):
    table, setting = write_sites(trial()), f"site_effect={effect}"
    site, terms = (" + site", TERMS) if effect == "intercept" else ("", ["Intercept", *TERMS])
    oracle = smf.ols(f"score ~ age + arm{site}", table).fit()
    assert_matches(found := regress("score ~ age + arm", setting), oracle.params, oracle.bse, terms)
    np.testing.assert_allclose(found.coefficients.high, oracle.conf_int()[1][terms])

    oracle = smf.poisson(f"falls ~ age + arm{site}", table, offset=np.log(table.years)).fit(**EXACT)
    found = regress("falls ~ age + arm + offset(log(years))", setting)
    assert_matches(found, oracle.params, oracle.bse, terms)

    coded = table.assign(state=table.state.map({"care": 0, "Home": 1, "Ward": 2}))
    oracle = smf.mnlogit(f"state ~ age + arm{site}", coded).fit(**EXACT)
    found = regress("state ~ age + arm", setting)
    assert_matches(found, oracle.params.loc[terms].T, oracle.bse.loc[terms].T)
    assert found.summary["outcomes"] == ["Home vs care", "Ward vs care"]
    write_sites(coded)
    assert_matches(
        regress("state ~ age + arm", setting, "family=logistic"),
        *found.coefficients[["coefficient", "std_error"]].T.values,
    )


def test_many_small_sites_neither_separate_nor_cost_a_column():
    table = trial([3, 4, 5, 6] * 8)
    table.to_csv("all.csv", index=False)
    mixed = table[table.groupby("site").ill.transform("nunique") > 1]
    assert len(mixed) < len(table)
    oracle = smf.logit("ill ~ age + arm + site", mixed).fit(**EXACT)
    found = regress("ill ~ age + arm", "task.path=all.csv", "partition.column=site")
    assert_matches(found, oracle.params, oracle.bse, TERMS)
    assert (found.summary["rows"], len(found.summary["sites"])) == (144, 32)
    found = regress("ill ~ age + arm + strata(site)", "task.path=all.csv")
    assert_matches(found, oracle.params, oracle.bse, TERMS)


def test_a_site_that_lacks_a_class_counts_towards_the_others():
    table = trial()
    table.loc[(table.site == "h00") & (table.state == "care"), "state"] = "Home"
    write_sites(table)
    found = regress("state ~ age")
    coded = table.assign(state=table.state.map({"care": 0, "Home": 1, "Ward": 2}))
    with pytest.warns(Warning, match="converge"):  # as the oracle's intercepts run off
        oracle = smf.mnlogit("state ~ age + 0 + site", coded).fit(disp=0, maxiter=22)
    assert_matches(found, oracle.params.loc["age"], oracle.bse.loc["age"])


def test_separating_and_collinear_terms_are_named_and_the_rest_keep_their_fit(caplog):
    table = trial()
    table["sign"] = 1 * ((table.ill == 1) & (table.index % 4 == 0))
    write_sites(
        table.assign(months=12 * table.age, beds=table.site.map({"h00": 1.1, "h01": 7.3, "h02": 2}))
    )
    found = regress("ill ~ age + sign + months + beds").coefficients.set_index("term")
    oracle = smf.logit("ill ~ age + site", table[table.sign == 0]).fit(**EXACT)
    assert [found.coefficient.age, found.std_error.age] == pytest.approx(
        [oracle.params.age, oracle.bse.age], abs=1e-7
    )
    assert [note[:8] for note in found.note] == ["", "separate", "left out", "left out"]
    assert found.coefficient[1:].isna().all()
    assert "no finite estimate: sign" in caplog.text
    assert regress("ill ~ age + sign", "strategy.penalty=1").coefficients.std_error.notna().all()


def test_wholly_separable_rows_have_no_estimate():
    table = trial()
    write_sites(table.assign(ill=1 * (table.crp > 8)))
    assert regress("ill ~ crp").coefficients.note[0].startswith("separated")


@pytest.mark.parametrize(("outcome", "model"), [("ill", smf.logit), ("score", smf.ols)])
def test_errors_are_clustered_where_ids_repeat(outcome, model):
    table = write_sites(trial().assign(patient=lambda t: 1000 + t.index // 2))
    groups = {"cov_type": "cluster", "cov_kwds": {"groups": table.patient}}
    oracle = model(f"{outcome} ~ age + arm + site", table).fit(
        **groups, **EXACT if outcome == "ill" else {}
    )
    found = regress(f"{outcome} ~ age + arm", "task.id=patient")
    assert_matches(found, oracle.params, oracle.bse, TERMS)
    assert (found.summary["patients"], found.summary["freedom"]) == (200, 199)
    with pytest.raises(BadInputError, match=r"task\.id='patient'"):
        regress(f"{outcome} ~ age + arm")


def test_robust_errors_can_be_asked_for_and_equal_rows_are_no_clusters():
    table = write_sites(pd.concat([trial(), trial()[:60]]))
    oracle = smf.ols("score ~ age + crp + site", table)
    assert_matches(
        regress("score ~ age + crp"), oracle.fit().params, oracle.fit().bse, ["age", "crp"]
    )
    robust = oracle.fit(cov_type="HC1")
    assert_matches(
        regress("score ~ age + crp", robust=True), robust.params, robust.bse, ["age", "crp"]
    )


def test_terms_in_vast_or_tiny_units_survive_masking():
    table = trial()
    write_sites(
        table.assign(year=table.age + 1950, crp=table.crp * 1e-12, score=table.score * 1e15)
    )
    found = regress(
        "score ~ year + I(year^2) + crp", "privacy.secure_aggregation=true"
    ).coefficients
    oracle = smf.ols("score ~ age + I(age**2) + crp + site", table).fit()
    np.testing.assert_allclose(found.coefficient[1:], oracle.params[-2:] * [1e15, 1e27], rtol=1e-6)
    np.testing.assert_allclose(found.std_error[1:], oracle.bse[-2:] * [1e15, 1e27], rtol=1e-6)


def test_a_reference_that_a_site_lacks_gives_it_no_estimate_of_another_contrast():
    table = trial()
    write_sites(table[(table.site != "h00") | (table.stage != "I")])
    age, second, third = regress("score ~ age + stage").summary["agreement"]
    assert [len(each["sites"]) for each in (age, second, third)] == [3, 2, 2]


def test_an_indicator_keeps_the_rows_that_lack_a_value():
    table = trial()
    table.loc[::7, "crp"], table.loc[::9, "stage"] = np.nan, None
    write_sites(table)
    found = regress("score ~ crp + stage", "task.indicators=true")
    filled = table.assign(gap=1 * table.crp.isna()).fillna(
        {"crp": table.crp.mean(), "stage": "none"}
    )
    oracle = smf.ols("score ~ crp + stage + gap + site", filled).fit()
    terms = ["crp", "stage[T.II]", "stage[T.III]", "gap", "stage[T.none]"]
    assert_matches(found, oracle.params, oracle.bse, terms)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["I(ill + 1) ~ age"], "is 1 or 2; name the event"),
        (["ill ~ age + offset(years)"], "family=poisson or logistic"),
        (["score ~ age", "family=poisson"], "needs counts"),
        (["state ~ age", "family=linear"], "only family=logistic"),
        (["state ~ age", "task.positive=gone"], "no category 'gone'; it has care, Home, Ward"),
        (["score ~ log(falls)"], "log(falls) is not a finite number"),
        (["I(age > 200) ~ crp", "policy.min_rows=1"], "nothing to fit"),
        (["score ~ 0 + arm", "site_effect=intercept"], "needs a formula with an intercept"),
        (["score ~ age", "by=arm"], "Kaplan-Meier"),
        (["score ~ age", "family=probit"], "family"),
        (["Surv(days, died) ~ age", "site_effect=none"], "times of events"),
        (["Surv(days, falls) ~ age"], "which value is the event"),
        (["Surv(days - 3, died) ~ age"], "times are negative"),
    ],
)
def test_bad_input_gets_one_message(cli, words, told):
    write_sites(trial())
    status, printed = cli("regress", *words, "task.sites=data", "out=r")
    assert (status, printed.count("error:"), Path("r").exists()) == (2, 1, False)
    assert told in printed


def test_the_page_is_for_a_clinician_and_keeps_text_as_text(cli):
    table = trial().rename(columns={"age": "<b>age</b> & 5%"})
    write_sites(table.assign(arm=table.arm.replace("Placebo", "=Sham()")))
    status, printed = cli(
        "regress",
        "Surv(days, died) ~ `<b>age</b> & 5%` + stage + relevel(arm, 'Drug')",
        "task.sites=data",
        "by=arm",
        "rounds=3",
        "out=r",
    )
    assert (status, "no use for rounds" in printed, "arm==Sham()" in printed) == (0, True, True)
    page = Path("r/report.html").read_text().partition("<body>")[2].partition("<script>")[0]
    for heading in (
        "Who was included",
        "Forest plot",
        "Kaplan",
        "proportional",
        "log hazard =",
        "Efron",
    ):
        assert heading in page
    assert not any(word in page for word in ("<b>age", "seed", "megabyte", " MB", "round "))
    assert r"\& 5\%" in Path("r/coefficients.tex").read_text()
    assert "hazard_ratio_high" in pd.read_csv("r/coefficients.csv")


def test_a_newton_run_gives_the_same_table_with_categories_as_typed():
    write_sites(trial())
    settings = ["task=table", "task.sites=data", "task.label=ill", "task.use=[age,arm,stage]"]
    undrift.run(*settings, strategy="newton", model="linear", site_effect="intercept", out="n")
    run, found = (
        pd.read_csv("n/coefficients.csv")[1:],
        regress("ill ~ .", *settings[:3], "task.use=[ill,age,arm,stage]"),
    )
    assert (
        [*run.term] == [*found.coefficients.term] == ["age", "arm=Placebo", "stage=II", "stage=III"]
    )
    assert_matches(found, run.coefficient, run.std_error)


def test_a_deployed_site_offers_only_its_listed_columns(cli):
    deployment = deployed(trial())
    for client in deployment.clients():
        add_lines(deployment.site(client), 'policy.features = ["age", "arm"]')
    with without_network(deployment):
        status, printed = cli("deploy", "regress", "fed", "ill ~ age + log(crp)")
    assert (status, "no column 'crp'" in printed) == (2, True)
    assert "The columns are age, arm, ill, died" in printed


def test_a_schema_names_a_category_that_is_thin_at_every_site(caplog):
    table = write_sites(trial().assign(awake=lambda t: np.where(t.index % 45 == 0, "No", "Yes")))
    oracle = smf.ols("score ~ C(awake, Treatment('Yes')) + site", table).fit()
    found = regress("score ~ awake", min_rows=5)
    assert ([*found.coefficients.term], "counts as 'other'" in caplog.text) == (
        ["awake=other"],
        True,
    )
    Path("s.yaml").write_text(
        "columns: {score: {min: 0, max: 55}, awake: {categories: ['No', 'Yes']}}"
    )
    found = regress("score ~ relevel(awake, 'Yes')", "task.schema=s.yaml", min_rows=5)
    assert [*found.coefficients.term] == ["awake=No"]
    assert_matches(found, oracle.params.iloc[1], oracle.bse.iloc[1])


@pytest.mark.slow
def test_the_real_server_gives_what_the_files_do(cli):
    formula = "Surv(days, died) ~ ns(age, 3) + arm * stage"
    with on_loopback(deployed(trial())):
        assert cli("deploy", "regress", "fed", formula, "by=arm", "out=real")[0] == 0
    local = regress(formula, by="arm", min_rows=5)
    assert json.loads(Path("real/summary.json").read_text()) == local.summary


def test_a_site_that_lacks_a_column_is_not_dropped_unasked():
    table = write_sites(trial())
    table[table.site == "h02"].rename(columns={"crp": "crp_mg"}).to_csv("data/h02.csv", index=False)
    with pytest.raises(BadInputError, match="no column 'crp' at h02"):
        regress("ill ~ crp")
    assert regress("ill ~ crp", "task.accept=crp").summary["rows"] == 280


def test_deployed_sites_apply_rules_to_the_outcome():
    table = trial()
    table.loc[table.index % 20 == 0, "ill"] = 9
    with without_network(deployed(table)):
        found = regress(
            "ill ~ age", "task.harmonize={all: {missing: {ill: [9]}}}", federation="fed"
        )
    assert (found.summary["rows"], found.summary["family"]) == (380, "logistic")


@pytest.mark.parametrize(
    ("formula", "sites"),
    [
        ("ill ~ I({})", 2),
        ("ill ~ I({})", 6),  # sites without anyone must not add up to enough people
        ("ill ~ age + log(1 - ({}))", 2),
        ("I(0 - ({})) ~ age", 2),
        ("I({}) ~ age", 2),
        ("ill ~ pmax(0, 0.001 - abs(crp - 7.777) - abs(age - 63))", 2),
    ],
)
def test_a_formula_does_not_tell_whether_one_patient_exists(formula, sites, caplog):
    caplog.set_level("INFO", "undrift")
    table, told = trial([40] * sites), []
    for crp in (7.777, 8):
        table.loc[50, ["age", "crp"]] = 63, crp
        write_sites(table)
        caplog.clear()
        with pytest.raises(BadInputError, match="too few people") as refusal:
            regress(formula.format("age == 63 & crp == 7.777"), min_rows=5)
        told.append((str(refusal.value), caplog.messages))
    assert told[0] == told[1]
