"""What `predict` makes of unknown values, and what it says beside each answer."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
from guarded import GuardedGrid
from helpers import REPOSITORY, run_on
from hypothesis import given
from hypothesis import strategies as st

import undrift
from task.data import features
from task.data.signature import Column
from task.objectives.events import event_of
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow

STORED = REPOSITORY / "tests/stored/format-2"
TABLE = "task=table task.label=outcome model=linear"
NEW = pandas.DataFrame({"age": 50, "smoker": 0, "sex": ["female", "male", None, "other"]})


def patients(path, seed=0, blanks=0, labels=(0, 1)):
    """A quarter are women, and one in fifty smokes."""
    random, rows = np.random.default_rng(seed), np.arange(200)
    table = pandas.DataFrame({"age": random.normal(50, 10, 200).round(), "smoker": rows % 50 < 1})
    table["sex"] = np.where(rows % 4, "male", "female")
    is_ill = random.random(200) < np.where(rows % 4, 0.7, 0.2)
    table["outcome"] = np.array(labels)[is_ill.astype(int)]
    table.loc[rows < blanks, "sex"] = None
    Path(path).parent.mkdir(exist_ok=True)
    table.astype({"smoker": int}).to_csv(path, index=False)
    return path


def regression(path, *more):
    words = f"{TABLE} task.path={path} strategy=newton strategy.penalty=0.1 clients=2 partition=iid"
    return undrift.run(*words.split(), *more)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return regression(patients(folder / "a.csv"), f"out={folder / 'r'}")


def log_odds(risks):
    return np.log(np.divide(risks, 1 - np.array(risks)))


def sex_of(run):
    return undrift.api.RunFolder(run.path).read().participants.signature.columns[2]


def exported_risks(cli, folder, rows):
    assert cli("export", folder, "model.onnx")[0] == 0
    inputs = {
        name: column.fillna("").to_numpy(object) if name in ("sex", "ward") else np.float32(column)
        for name, column in rows.items()
    }
    return onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0][:, 1]


def test_an_unknown_category_gets_the_mean_log_odds_of_the_training_rows(cli, fitted):
    risks = fitted.predict(NEW)["risk"]
    female, male, blank, unseen = log_odds(risks)
    share = sex_of(fitted).shares[0]
    assert share == pytest.approx(0.25, abs=0.05)
    assert male - female > 1
    assert blank == unseen == pytest.approx(share * female + (1 - share) * male, abs=1e-5)
    assert exported_risks(cli, fitted.path, NEW) == pytest.approx(risks, abs=1e-6)


def test_an_indicator_makes_a_blank_a_category_of_its_own(cli):
    table = pandas.read_csv(patients("a.csv", blanks=60))
    table.fillna({"sex": "unasked"}).to_csv("b.csv", index=False)
    flagged, named = regression("a.csv", "task.indicators=sex"), regression("b.csv")
    risks = flagged.predict(NEW[:3])["risk"]
    assert risks.tolist() == pytest.approx(named.predict(NEW[:3].fillna("unasked"))["risk"], 1e-5)
    ours, theirs = (pandas.read_csv(run.path / "coefficients.csv") for run in (flagged, named))
    assert ours["term"].tolist()[-2:] == ["sex=male", "sex missing"]
    assert ours["coefficient"].tolist() == pytest.approx(theirs["coefficient"], abs=1e-5)
    assert exported_risks(cli, flagged.path, NEW[:3]) == pytest.approx(risks, abs=1e-6)


@pytest.mark.parametrize("source", ["task.path=data/a.csv clients=2", "task.sites=data"])
def test_an_indicator_that_has_learnt_nothing_adds_nothing(cli, source):
    patients("data/a.csv"), patients("data/b.csv", 1)
    run = undrift.run(*f"{TABLE} {source} task.indicators=true rounds=1".split())
    age = undrift.api.open_model(run.path).signature.columns[0].mean
    rows = NEW[:2].assign(age=[age, None], sex="male")
    average, missing = risks = run.predict(rows)["risk"]
    assert average == missing
    assert exported_risks(cli, run.path, rows) == pytest.approx(risks, abs=1e-6)


@pytest.mark.parametrize(
    "masking", ["", pytest.param("privacy.secure_aggregation=true", marks=pytest.mark.slow)]
)
def test_real_sites_agree_on_the_shares_and_weights_of_a_simulation(masking):
    deployment = Deployment.create(Path("fed"), "127.0.0.1", 9092, ["a", "b", "c"])
    for n, name in enumerate("abc"):
        allow(deployment.site(n), Path(patients(f"data/{name}.csv", n, 30 * n)), [])
    real = run_on(f"{TABLE} rounds=1 {masking} out=real", GuardedGrid(deployment))
    simulated = run_on(f"{TABLE} rounds=1 {masking} task.sites=data clients=3 out=sim")
    ours, theirs = (sex_of(undrift.load_run(name)) for name in ("real", "sim"))
    assert ours.shares == theirs.shares == pytest.approx([0.25, 0.75], abs=0.03)
    assert real["test_loss"] == pytest.approx(simulated["test_loss"], abs=1e-6)


@given(st.lists(st.sampled_from([0, 1, 2, np.nan]), min_size=1).filter(lambda c: c[0] >= 0))
def test_filling_in_leaves_every_features_mean_as_it_is(codes):
    cells, own = np.array(codes, float)[:, None], [Column(name="c", categories=[*"abc"])]
    agreed = features.summarise(cells.T, own)
    encoded = features.encode(cells, own, agreed, True)
    np.testing.assert_allclose(encoded.mean(0), encoded[cells[:, 0] >= 0].mean(0), atol=1e-6)
    np.testing.assert_allclose(encoded.sum(1), 1, atol=1e-6)


def test_a_wide_table_is_filled_in_a_batch_at_a_time():
    column = Column(name="c", categories=[f"c{n}" for n in range(4096)], shares=[])
    parts = [features.encode(np.array([[c]]), [column], [column], True) for c in (7.0, np.nan)]
    known, blank = features.concatenated(parts)[np.arange(2)]
    assert (np.flatnonzero(known).tolist(), {*blank}) == ([7], {1 / 4096})


def test_a_stored_model_mixes_evenly_unless_it_has_learnt_what_a_blank_means(cli):
    for name in ("table", "blanks"):
        shutil.copytree(STORED / name, name)
    rows = pandas.DataFrame({"age": 50, "dose": 3, "ward": [*"abc", None]})
    mixes = [
        undrift.api.open_model(Path(name)).signature.columns[2].mix for name in ("table", "blanks")
    ]
    assert mixes == [[1 / 3] * 3, [0] * 3]
    risks = undrift.load_run("table").predict(rows)["risk"]
    assert min(risks[:3]) < risks[3] < max(risks[:3])
    assert exported_risks(cli, "table", rows) == pytest.approx(risks, abs=1e-6)


def test_onnx_keeps_the_digits_of_a_number_far_from_zero(cli):
    table = pandas.read_csv(patients("a.csv"))
    table.assign(age=1.7e9 + table["age"] + 30 * table["outcome"]).to_csv("a.csv", index=False)
    run, rows = regression("a.csv"), NEW[:2].assign(age=[1.7e9 + 55, 1.7e9 + 70])
    assert "As float64: age" in cli("export", run.path, "model.onnx")[1]
    inputs = {"age": rows["age"].to_numpy(), "smoker": np.zeros(2, np.float32)}
    inputs["sex"] = rows["sex"].to_numpy(object)
    [found] = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    assert found[:, 1] == pytest.approx(run.predict(rows)["risk"], abs=1e-6)


def test_a_model_is_never_tested_on_rows_that_init_was_trained_on(cli, fitted):
    again = undrift.run(init=fitted.path, seed=5, rounds=0)
    assert again.summary["test_loss"] == pytest.approx(fitted.summary["test_loss"])
    status, printed = cli("run", f"init={fitted.path}", "fold=1", "rounds=0")
    assert (status, "give split_seed=0 fold=0" in printed) == (2, True)
    assert cli("run", f"init={fitted.path}", "task.validation=0", "rounds=0")[0] == 0


def test_init_is_refused_from_a_stored_split_that_parted_an_ids_rows(cli):
    table = pandas.read_csv(STORED / "blanks.csv")
    table.assign(patient=table["patient"] // 3).to_csv("visits.csv", index=False)
    config = Path(shutil.copytree(STORED / "blanks", "old"), "config.yaml")
    here = str(Path("visits.csv").resolve())
    config.write_text(config.read_text().replace("/tmp/study/blanks.csv", here))
    status, printed = cli("run", "init=old", "task.path=visits.csv", "rounds=0")
    assert (status, "parted ids or copies" in printed) == (2, True)


def test_each_row_says_what_the_model_had_to_guess_at(cli, fitted):
    lines = ["50,1,male", "700,0,Male ", "-20,0,female", ",2,?", "50,0,other", "NA,0,NA"]
    Path("new.csv").write_text("\n".join(["age,smoker,sex", *lines]))
    assert fitted.predict("new.csv")["warning"].tolist() == [
        "",
        "age far out",
        "age far out",
        "age missing; smoker far out; sex missing",
        "sex unseen",
        "age missing; sex missing",
    ]
    assert "marks 5 of 6 rows" in cli("predict", fitted.path, "new.csv")[1]
    assert fitted.predict(NEW[["age"]][:1])["warning"][0] == "smoker missing; sex missing"


@pytest.mark.parametrize(
    ("name", "rows", "marks"),
    [
        ("private", {"age": [90, 91], "dose": 3, "ward": "a"}, ["", "age far out"]),
        ("text", {"text": ["cough", " ", "calm"]}, ["", "text missing", ""]),
    ],
)
def test_a_schemas_range_and_an_empty_text_are_marked(name, rows, marks):
    found = undrift.load_run(STORED / name).predict(pandas.DataFrame(rows))
    assert found["warning"].tolist() == marks


def test_the_risk_is_the_events_whichever_class_is_likelier(cli, fitted):
    NEW[:2].to_csv("new.csv", index=False)
    status, printed = cli("predict", fitted.path, "new.csv")
    woman, man = pandas.read_csv(io.StringIO(printed), nrows=2).to_dict("records")
    assert (status, woman["label"], man["label"]) == (0, 0, 1)
    assert (woman["risk"], man["risk"]) == pytest.approx(
        (1 - woman["probability"], man["probability"])
    )
    assert "`risk` is the probability of '1'" in printed


def test_where_the_names_do_not_tell_the_event_each_risk_is_named(cli):
    run = regression(patients("a.csv", labels=("b", "a")))
    found = run.predict(NEW)
    assert [*found] == ["label", "probability", "risk_of_a", "risk_of_b", "warning"]
    assert run.predict(NEW, "task.positive=a")["risk"].equals(found["risk_of_a"])
    assert cli("predict", run.path, "a.csv", "task.positive=c")[0] == 2


@pytest.mark.parametrize(
    ("classes", "event"),
    [
        *[("0,1", 1), ("-1,1", 1), ("No,Yes", 1), ("ill,well", 0), ("benign,malignant", 1)],
        *[("no_recurrence,recurrence", 1), ("not survived,survived", 0), ("fraud,non fraud", 0)],
        *[("1,2", None), ("cat,dog", None), ("-1,0", None), ("0,1,2", None)],
    ],
)
def test_the_event_is_the_class_beside_the_uneventful_one(classes, event):
    assert event_of(classes.split(",")) == event


@pytest.mark.slow
def test_the_command_answers_alike_without_flower_hydra_and_pandas(cli):
    words = ["predict", str(STORED / "ditto"), str(STORED / "blanks.csv"), "--client=east"]
    command = [sys.executable, "-X", "importtime", "-m", "undrift", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert imported & {"torch", "flwr", "hydra", "pandas.core"} == {"torch"}
    assert (cli(*words)[0], cli.out) == (0, done.stdout)
