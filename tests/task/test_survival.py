"""`task.target=survival`, against hand values, known hazards and lifelines."""

import io
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index

import undrift
from conf.compose import compose
from task.data.signature import Column
from task.loading.cache import load_corpus
from task.objectives.concordance import concordance
from task.objectives.scoring import scores_of, tally_of

TABLE = ["task=table", "task.label=died", "task.duration=days", "task.target=survival"]


def patients(rows, seed=0):
    """The cumulative hazard is exp(x) * (t / 100) ** 1.5, and follow-up ends at 50 to 200."""
    random = np.random.default_rng(seed)
    x, end = random.normal(size=rows), random.uniform(50, 200, rows)
    time = 100 * (random.exponential(size=rows) / np.exp(x)) ** (1 / 1.5)
    return pd.DataFrame({"x": x, "died": 1 * (time < end), "days": np.minimum(time, end).round()})


def write_sites(rows):
    Path("sites").mkdir()
    for site in range(3):
        patients(rows, site).to_csv(f"sites/{site}.csv", index=False)


def survival():
    """Outputs of 0 are a hazard of 0.5 / 10."""
    objective = undrift.Survival((), [Column(name="e", mean=0.5), Column(name="t", mean=10, sd=5)])
    objective.task = compose([*TABLE, "task.risk_by=[10,100]"]).task
    return objective


def test_concordance_by_hand():
    # The event at 1 is rightly before three rows. That at 2 ties with one, and is wrong with one.
    durations, events = np.array([1, 2, 2, 3]), np.array([True, True, False, False])
    assert concordance(durations, events, np.array([9, 5, 5, 6])) == (3.5, 5)
    assert concordance(durations, np.zeros(4, bool), durations) == (0, 0)


@given(st.integers(0, 999), st.integers(1, 60))
def test_concordance_is_that_of_lifelines_with_any_ties(seed, kinds):
    random = np.random.default_rng(seed)
    (durations, risks), events = random.integers(0, kinds, (2, 80)), random.random(80) < 0.6
    right, pairs = concordance(durations, events, risks)
    assert right / pairs == pytest.approx(concordance_index(durations, -risks, events))


def test_outputs_of_zero_are_the_overall_rate():
    risks = survival().columns(np.zeros((1, 4), np.float32))
    assert [risks["risk_by_10"][0], risks["risk_by_100"][0]] == pytest.approx(
        [0.39347, 0.99326], 1e-5
    )
    assert survival().loss(torch.zeros(1, 4), torch.tensor([[0, 30.0]])) == pytest.approx(1.5)


@pytest.mark.parametrize("output", [-500.0, 0.0, 500.0])
def test_a_time_of_zero_and_wild_outputs_have_finite_slopes(output):
    labels = torch.tensor([[1, 0.0], [0, 0], [1, 1e4]])
    loss, slope = survival().loss_and_slope(torch.full((3, 4), output), labels)
    assert torch.cat([loss[None], slope.ravel()]).isfinite().all()


def test_a_teachers_soft_labels_are_best_met_by_its_own_outputs():
    teacher = np.array([[0.5, -1, 0.3, 0.2]], np.float32)
    labels = torch.tensor(survival().soft_labels(teacher))
    assert survival().loss_and_slope(torch.tensor(teacher), labels)[1].abs().max() < 1e-6


def test_a_tally_is_four_numbers_and_a_site_with_no_event_has_no_c_index():
    tally = tally_of(survival(), np.array([[0, 3], [0, 5]], np.float32), np.eye(4, dtype="f")[:2])
    assert [sums.size for sums in tally.values()] == [1] * 4
    assert "c_index" not in scores_of(survival(), tally)


@pytest.mark.parametrize("how", ["strategy=newton", "strategy=scaffold rounds=6 local.lr=0.05"])
def test_sites_learn_the_true_risk_and_onnx_gives_the_same(cli, how):
    write_sites(1200)
    assert cli("run", *TABLE, "task.sites=sites", "model=linear", *how.split(), "out=r")[0] == 0
    Path("new.csv").write_text("x\n-1\n0\n1\n")
    cli("predict", "r", "new.csv", "task.risk_by=[30,100]")
    risks = pd.read_csv(io.StringIO(cli.out))[["risk_by_30", "risk_by_100"]].to_numpy()
    truth = 1 - np.exp(-np.outer(np.exp([-1, 0, 1]), [0.3**1.5, 1]))
    assert risks == pytest.approx(truth, abs=0.05)
    assert cli("export", "r", "m.onnx", "task.risk_by=100")[0] == 0
    session = onnxruntime.InferenceSession("m.onnx")
    kind = np.float64 if "double" in session.get_inputs()[0].type else np.float32
    [found] = session.run(["risk_by_100"], {"x": np.array([-1, 0, 1], kind)})
    assert found == pytest.approx(risks[:, 1], abs=1e-5)
    assert "extrapolated" in cli("predict", "r", "new.csv", "task.risk_by=900")[1]


def test_the_runs_c_index_is_that_of_its_predictions():
    Path("d").mkdir()
    patients(200).to_csv("d/train.csv", index=False)
    (test := patients(150, 1)).to_csv("d/test.csv", index=False)
    run = undrift.run(*TABLE, "task.path=d", "task.risk_by=60", clients=2, rounds=2, out="r")
    expected = concordance_index(test.days, -run.predict(test).risk_by_60, test.died)
    assert run.summary["test_c_index"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("values", "settings", "events"),
    [
        (["0", "1.0"], [], [0, 1]),
        (["Dead", "alive"], [], [1, 0]),
        (["N", "N"], [], [0, 0]),
        (["1", "2"], ["task.positive=2"], [0, 1]),
    ],
)
def test_the_event_is_read_by_its_name(values, settings, events):
    Path("t.csv").write_text(f"x,died,days\n5,{values[0]},0\n3,{values[1]},2.5\n")
    corpus = load_corpus(compose([*TABLE, "task.path=t.csv", *settings]).data)
    assert corpus.splits["train"].labels.tolist() == [[events[0], 0], [events[1], 2.5]]
    assert [column.name for column in corpus.signature.columns] == ["x"]


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda d: d.assign(died=d.died + 1), "", "task.positive=VALUE"),
        (lambda d: d.rename(columns={"died": "censored"}), "task.label=censored", "task.positive"),
        (lambda d: d.assign(days=d.days - 40), "", "is negative"),
        (lambda d: d.assign(years=d.days / 365), "", "'years' gives the label away"),
        (lambda d: d, "task.duration=null", "needs task.duration"),
        (lambda d: d, "task.target=class", "needs task.target=survival"),
        (lambda d: d, "task.duration=died", "one other column"),
        (lambda d: d, "privacy.noise=1 task.standardize=false", "its range in task.schema"),
    ],
)
def test_what_is_unclear_is_refused(cli, change, settings, words):
    change(patients(100)).to_csv("t.csv", index=False)
    given = dict(setting.split("=") for setting in [*TABLE, *settings.split()])
    status, printed = cli("run", *map("=".join, given.items()), "task.path=t.csv", "clients=2")
    assert (status, words in printed) == (2, True), printed


def test_a_drafted_schema_serves_record_level_privacy(cli):
    write_sites(300)
    cli("schema", *TABLE, "task.path=sites/0.csv")
    Path("schema.yaml").write_text(cli.out)
    private = "task.schema=schema.yaml privacy.unit=record privacy.epsilon=8 rounds=2 model=linear"
    run = undrift.run(*TABLE, "task.sites=sites", *private.split(), out="r")
    assert run.summary["test_c_index"] > 0.65


@pytest.mark.parametrize(
    ("times", "is_noted"), [(lambda d: d, True), ("2020-01-{:02.0f}".format, False)]
)
def test_a_numeric_time_is_said_to_only_order_the_split(cli, times, is_noted):
    Path("sites").mkdir()
    for site in range(2):
        table = patients(60, site)
        table.assign(days=(table.days % 28 + 1).map(times)).to_csv(f"sites/{site}.csv", index=False)
    status, printed = cli("run", *TABLE[:2], "task.time=days", "task.sites=sites", "rounds=0")
    assert (status, "only orders the split; for a time to an event" in printed) == (0, is_noted)


@pytest.mark.parametrize(("cell", "words"), [("", "task.duration"), ("soon", "needs a date")])
def test_a_gap_in_a_numeric_time_is_one_clear_error(cli, cell, words):
    Path("t.csv").write_text(f"x,died,days\n5,1,1322\n3,0,{cell}\n4,0,7\n")
    status, printed = cli("run", *TABLE[:2], "task.time=days", "task.path=t.csv")
    assert (status, words in printed) == (2, True)


def test_several_columns_of_numbers_are_one_label():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "z"])
    table.assign(a=table.x + table.z, b=5 - table.x + 2 * table.z).to_csv("t.csv", index=False)
    settings = "task=table task.path=t.csv task.label=[a,b] task.target=number model=linear"
    run = undrift.run(*settings.split(), strategy="newton", clients=2, out="r")
    found = run.predict(pd.DataFrame({"x": [1], "z": [1]}))
    assert [found.prediction_a[0], found.prediction_b[0]] == pytest.approx([2, 6], abs=1e-4)


class Cox(undrift.Objective):
    """A user's own. With no ties, Breslow's partial likelihood is Efron's."""

    outputs = 1

    def loss(self, outputs, labels):
        order = labels[:, 1].argsort(descending=True)
        risks = outputs[order, 0]
        return (labels[order, 0] * (risks.logcumsumexp(0) - risks)).sum() / len(labels)


def test_newton_fits_a_loss_that_couples_rows_as_a_stratified_cox_model():
    random, tables = np.random.default_rng(0), []
    for site in range(3):
        table = patients(120, site).assign(arm=random.choice(["a", "b"], 120))
        table["days"] += (site + np.arange(120)) / 256
        Path("sites").mkdir(exist_ok=True)
        table.to_csv(f"sites/{site}.csv", index=False)
        tables.append(table.assign(site=site, arm=table.arm == "b"))
    settings = "task=table task.sites=sites task.label=[died,days] task.validation=0 model=linear"
    undrift.run(*settings.split(), f"task.target={__name__}.Cox", strategy="newton", out="r")
    found = pd.read_csv("r/coefficients.csv").set_index("term").coefficient
    oracle = CoxPHFitter().fit(
        pd.concat(tables, ignore_index=True),
        "days",
        "died",
        strata="site",
        fit_options={"precision": 1e-12, "r_precision": 1e-15},
    )
    assert [found["x"], found["arm=b"]] == pytest.approx([*oracle.params_], abs=1e-5)
    assert np.isnan(found["(intercept)"])


def test_a_row_with_no_duration_is_left_out():
    Path("t.csv").write_text("x,died,days\n5,1,3\n3,0,\n4,0,7\n")
    corpus = load_corpus(compose([*TABLE, "task.path=t.csv"]).data)
    assert corpus.splits["train"].labels.tolist() == [[1, 3], [0, 7]]


@pytest.mark.slow
def test_choose_compares_by_the_c_index():
    write_sites(200)
    choice = undrift.choose(
        *TABLE, "task.sites=sites", "strategy=fedavg,scaffold", "rounds=3", budget=1
    )
    assert (choice["metric"], choice["scores"]["constant"]) == ("c_index", 0.5)
    assert choice["winner"]["score"] > 0.65
