"""An analyst tries to read one person's values from all that leaves a site as it is installed."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
from flwr.app import Message
from guarded import GuardedGrid, add_lines
from helpers import run_on
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import undrift
from strategies.queries.answers import sections_of
from strategies.transport.flower import compat
from strategies.transport.wire import from_parameters
from task.data.people import smoothed
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow

RUN = "task=table task.label=ill model=linear rounds=1"
ONE_STEP = "local.batch_size=1000 local.lr=1"
NAMES = ("Zebedee", "mayor", "leprosy")


def patients(seed, rows=100):
    random = np.random.default_rng(seed)
    age = random.integers(40, 80, rows)
    return pandas.DataFrame(
        {
            "name": [f"Zebedee {seed}-{n}" for n in range(rows)],
            "age": age,
            "dose": random.normal(0, 1, rows).round(2),
            "job": np.resize(["clerk", "nurse", "driver"], rows),
            "ill": np.where(age + random.normal(0, 8, rows) > 60, "yes", "no"),
        }
    )


def installed(*tables, settings=("task.label=ill",)):
    """Sites from `deploy init` and `deploy allow`, and the same files in sites/."""
    for folder in ("fed", "sites", "r"):
        shutil.rmtree(folder, ignore_errors=True)
    Path("sites").mkdir()
    deployment = Deployment.create(Path("fed"), "127.0.0.1", 1, [*"abcd"[: len(tables)]], 2)
    for client, table in enumerate(tables):
        table.to_csv(path := Path(f"sites/{deployment.name(client)}.csv"), index=False)
        allow(deployment.site(client), path, settings)
    return deployment


class Analyst(GuardedGrid):
    """Keeps every reply of the first site."""

    def __init__(self, deployment):
        super().__init__(deployment)
        self.heard: list[Message] = []

    def deliver(self, message):
        reply = super().deliver(message)
        if message.metadata.dst_node_id == min(self.sites):
            self.heard.append(reply)
        return reply

    def arrays(self):
        for content in (reply.content for reply in self.heard if reply.has_content()):
            if "evaluateres.metrics" in content:
                yield sections_of(compat.recorddict_to_evaluateres(content))
            elif content.array_records.get("fitres.parameters"):
                yield from_parameters(compat.recorddict_to_fitres(content, True).parameters)

    def texts(self):
        return repr([r.content.config_records if r.has_content() else r.error for r in self.heard])

    def introduction(self):
        return json.loads(self.heard[0].content["Introduction"]["json"])


def analysed(tables, settings=""):
    run_on(f"{RUN} {settings} out=r", analyst := Analyst(installed(*tables)))
    return analyst


def names_on_disk(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return {name for name in NAMES for path in files if name.encode() in path.read_bytes()}


def same(first, second):
    return all(
        ours.keys() == theirs.keys() and all(np.array_equal(ours[n], theirs[n]) for n in ours)
        for ours, theirs in zip(first, second, strict=True)
    )


def test_a_new_site_offers_nothing(cli):
    deployment = Deployment.create(Path("fed"), "127.0.0.1", 1, ["a"], 2)
    patients(0).to_csv("fed/site-a/a.csv", index=False)
    add_lines(deployment.site(0), 'data = "a.csv"')
    for settings in (RUN, "task=digits"):
        with pytest.raises(undrift.BadInputError, match="undrift deploy allow"):
            run_on(settings, GuardedGrid(deployment))
    assert "policy       FAILED" in cli("deploy", "check", deployment.site(0))[1]


def test_allow_leaves_out_what_identifies_and_says_why(cli):
    table = patients(0).assign(
        patient_id=np.arange(100) // 2,
        seen="2021-03-04",
        born=19500101 + 10000 * (np.arange(100) // 3),
        code=np.random.default_rng(0).integers(10**8, 10**9, 100),
        who=[f"Ann Lee{n}" for n in range(100)],
        remark=[f"came in on day {n} with a bad cough" for n in range(100)],
        PostCode="AB1",
    )
    site = installed(patients(0)).site(0)
    add_lines(site, "# ours", 'policy.modules = [\n  "mine",\n]', 'policy.split_by = [\n "job"]')
    table.to_csv("all.csv", index=False)
    status, printed = cli("deploy", "allow", site, "all.csv", "policy.min_rows=10")
    config = tomllib.loads(text := (site / "node.toml").read_text())
    assert (status, config["data"], "# ours" in text) == (0, str(Path("all.csv").absolute()), True)
    offered = ["age", "dose", "job", "ill"]
    assert config["policy"] == {
        "features": offered,
        "labels": offered,
        "person": "patient_id",
        "rows": 100,
        "min_rows": 10,
        "modules": ["mine"],
    }
    reasons = dict(
        line.split(" it looks like ") for line in printed.splitlines() if "it looks" in line
    )
    assert {title.strip(): why for title, why in reasons.items()} == {
        "name": "a name",
        "seen": "exact dates",
        "born": "exact dates",
        "code": "an identifier",
        "who": "names or codes",
        "remark": "free text",
        "PostCode": "an address or contact",
    }
    assert cli("deploy", "allow", site, "all.csv", "task.label=name")[0] == 2
    table.to_csv("bare.csv", index=False, header=False)
    assert "looks like data" in cli("deploy", "allow", site, "bare.csv")[1]
    cli("deploy", "allow", site, "all.csv", "task=text", "task.text=remark", "task.label=ill")
    policy = tomllib.loads((site / "node.toml").read_text())["policy"]
    assert (policy["features"], policy["labels"]) == (["remark"], ["ill"])


@pytest.mark.parametrize(
    ("cells", "is_offered"),
    [
        ([f"{412345678 + n * n}.0" for n in range(100)], False),
        ([f"{412345678 + n * n:,}" for n in range(100)], False),
        ([412345678 + (n // 2) ** 2 for n in range(100)], False),
        ([44200 + n * 7 % 90 for n in range(100)], False),
        ([150000 + n * 7 % 90 * 1000 for n in range(100)], True),
        ([f"{100 + n * n / 1000:.3f}" for n in range(100)], True),
    ],
)
def test_allow_knows_codes_and_dates_as_a_spreadsheet_saves_them(cells, is_offered):
    site = installed(patients(0).assign(x=cells)).site(0)
    features = tomllib.loads((site / "node.toml").read_text())["policy"]["features"]
    assert ("x" in features) == is_offered


def test_allow_serves_a_folder_of_images(cli, pictures):
    site = installed(patients(0)).site(0)
    assert cli("deploy", "allow", site, pictures)[0] == 0
    summary = run_on(
        "task=image task.size=8 model=linear rounds=1", GuardedGrid(Deployment.open(Path("fed")))
    )
    assert summary["sites"]["a"]["rows"] == 60


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ("task.label=name", "may not be a label"),
        ("task.categories=[name]", "occurs in no site's data"),
        ("task.use=[name]", "cannot read its data"),
        ("task.group=name", "may not decide"),
        ('task.harmonize={"a":{"rename":{"name":"x"}}}', "cannot read its data"),
        ('task.harmonize={"a":{"rename":{"ill":"x","job":"ill"}}}', "may not be a"),
        ("local.steps=1 local.batch_size=1", "behind an update"),
        ("task.validation=0.99", "too few people"),
    ],
)
def test_no_setting_reaches_a_hidden_column_or_a_single_row(settings, refusal):
    analyst = Analyst(installed(patients(0)))
    with pytest.raises(undrift.BadInputError, match=refusal):
        run_on(f"{RUN} {settings}", analyst)
    assert "Zebedee" not in analyst.texts()


def test_a_column_of_names_that_is_offered_by_mistake_names_nobody():
    tables = [patients(0), patients(1)]
    analyst = Analyst(installed(*tables, settings=["task.accept=[name]"]))
    run_on(f"{RUN} task.categories=[name] out=r", analyst)
    [name, *_] = json.loads(Path("r/model.json").read_text())["signature"]["columns"]
    assert name["categories"] == ["other"]
    with pytest.raises(undrift.BadInputError, match="no label is shared"):
        run_on(f"{RUN} task.label=name", analyst)
    assert "zebedee" not in analyst.texts().lower()
    assert not names_on_disk("r", "fed/site-b/state")


def test_a_site_of_one_row_sits_out_and_the_simulation_has_the_same_weights(caplog):
    tables = [patients(0, 1), patients(1), patients(2), patients(3, 30)]
    tables[1].loc[:2, ["job", "dose"]] = "mayor", np.nan
    tables[2].loc[5, "ill"], tables[3]["ill"] = "leprosy", ["yes"] * 3 + ["no"] * 27
    analyst = analysed(tables, "rounds=2")
    assert (analyst.introduction()["sits_out"], analyst.introduction()["data"]) == (True, None)
    assert not [*analyst.arrays()]
    assert "site a sits out" in caplog.text
    simulation = f"{RUN} task.sites=sites task.ignore=[name] clients=4"
    run_on(f"{simulation} out=s")
    simulated = run_on("resume=s rounds=2")
    deployed = json.loads(Path("r/summary.json").read_text())
    assert [*simulated["sites"]] == [*"bcd"]
    for name in ("weights_sha256", "test_auroc", "sites"):
        assert simulated[name] == deployed[name]
    run_on(f"{simulation} clients=1 out=pooled")
    assert not names_on_disk("r", "s", "pooled", "fed/site-c/state")
    assert json.loads(Path("s/model.json").read_text())["signature"]["classes"] == [
        "no",
        "other",
        "yes",
    ]


@pytest.mark.parametrize("settings", [ONE_STEP, "task.indicators=true strategy=scaffold"])
@pytest.mark.parametrize(
    ("column", "usual", "values"),
    [("crp", np.nan, (3.5, 88.0)), ("hiv", 0, (1, 0)), ("job", "clerk", ("mayor", "nurse"))],
)
def test_a_value_that_one_person_has_changes_no_statistic_or_update(
    settings, column, usual, values
):
    other = patients(1).assign(crp=np.arange(100) / 7, hiv=np.arange(100) % 3 // 2)
    heard = []
    for value in values:
        table = patients(0).assign(**{"crp": other["crp"], "hiv": other["hiv"], column: usual})
        table.loc[0, column] = value
        answers = analysed([table, other], settings).arrays()
        heard.append([{n: a[n] for n in a.keys() - {"merged", "folded"}} for a in answers])
    trained = [[a for a in each if {"moments", "update"} & a.keys()][-2:] for each in heard]
    assert [{"moments", "update"} & a.keys() for a in trained[0]] == [{"moments"}, {"update"}]
    if column == "job":  # whose `other` makes the model wider
        assert trained[0][0]["categories"].sum() == trained[0][0]["categories"].max()
    else:
        assert same(*trained)


class FromZero(undrift.FedAvg):
    def before_rounds(self, ask):
        self.weights = self.weights._replace(trainable=0 * self.weights.trainable)


@pytest.mark.parametrize(("min_rows", "is_read"), [(1, True), (5, False)])
def test_an_update_does_not_give_the_age_of_a_sites_only_ill_patient(min_rows, is_read):
    """From zero weights, a full step is the sum of (label - 1/2) * age over the rows."""
    table = patients(0).assign(ill="no")
    table.loc[0, ["ill", "age"]] = "yes", 97
    deployment = installed(table, patients(1))
    modules = 'policy.modules = "test_default_policy"'
    add_lines(deployment.site(0), f"policy.min_rows = {min_rows}", modules)
    add_lines(deployment.site(1), modules)
    own = "strategy._target_=test_default_policy.FromZero task.use=[age] task.standardize=false"
    run_on(f"{RUN} {ONE_STEP} {own} max_loss=null", analyst := Analyst(deployment))
    statistics, *_, report = [a for a in analyst.arrays() if {"moments", "update"} & a.keys()]
    rows, total, _ = statistics["moments"][:, 0]
    assert (abs(report["update"][1] * rows + total / 2 - 97) < 0.01) == is_read
    assert statistics["train"].tolist() == ([rows - 1, 1] if is_read else [0, 0])


def test_a_small_class_leaves_no_histogram_and_a_small_split_no_score():
    table = patients(0, 40).assign(ill=["yes"] * 10 + ["no"] * 30)
    *_, scores = analysed([table, patients(1)]).arrays()
    assert not any(scores[name].any() for name in scores if name.startswith(("val", "constant")))
    assert not any(scores[f"test.{name}"].any() for name in ("counts", "ranks", "calibration"))
    summary = json.loads(Path("r/summary.json").read_text())
    a, b = summary["sites"].values()
    assert "test_auroc" not in a
    assert summary["test_accuracy"] == pytest.approx(
        (8 * a["test_accuracy"] + 20 * b["test_accuracy"]) / 28
    )


def test_predict_and_onnx_fold_a_rare_category_as_the_run_did(cli):
    tables = [patients(0), patients(1)]
    tables[0].loc[::8, "job"] = [f"mayor of {n}" for n in range(13)]
    analysed(tables)
    jobs = np.array(["mayor of 3", "other", ""], object)
    risks = undrift.load_run("r").predict(pandas.DataFrame({"age": 60, "dose": 0, "job": jobs}))
    assert risks["risk"][0] == risks["risk"][1] != risks["risk"][2]
    assert cli("export", "r", "m.onnx")[0] == 0
    numbers = {"age": np.full(3, 60, np.float32), "dose": np.zeros(3, np.float32)}
    [found] = onnxruntime.InferenceSession("m.onnx").run(["probabilities"], numbers | {"job": jobs})
    assert found[:, 1] == pytest.approx(risks["risk"].to_numpy(), abs=1e-5)


def test_people_are_counted_where_the_site_names_them():
    visits = patients(0).assign(patient_id=np.arange(100) // 5)
    visits.loc[:19, "job"] = "mayor"  # twenty rows, but four people
    analyst = analysed([visits, patients(1)])
    assert "mayor" not in analyst.texts()
    assert all(analyst.introduction()["data"][n] % 5 == 0 for n in ("rows", "test_rows"))
    assert analysed([visits.assign(patient_id=np.arange(100) // 25), patients(1)]).introduction()[
        "sits_out"
    ]
    config = Path("fed/site-a/node.toml")
    config.write_text(config.read_text().replace("\npolicy.person", "\n# policy.person"))
    with pytest.raises(undrift.BadInputError, match="its log says why"):
        run_on(RUN, GuardedGrid(Deployment.open(Path("fed"))))


def test_an_exact_fit_with_too_few_people_for_its_terms_is_masked_or_refused():
    tables = [patients(0, 14).drop(columns="job"), patients(1), patients(2)]
    tables[0] = tables[0].assign(
        x=np.arange(14) % 7 / 3, y=np.arange(14) % 5 / 3, ill=["yes", "no"] * 7
    )
    with pytest.raises(undrift.RunFailedError, match=r"site a: an exact fit of \d+ terms needs 3"):
        analysed(tables[:2], "strategy=newton")
    analyst = analysed(tables, "strategy=newton rounds=2")
    assert not any("hessian" in answer for answer in analyst.arrays() if "update" not in answer)


@pytest.mark.parametrize(("sites", "rows"), [(2, "the training rows alone"), (3, "all 240 rows")])
def test_sums_of_every_row_do_not_give_a_small_held_out_class(caplog, sites, rows):
    caplog.set_level("INFO")
    tables = [patients(n, 100 if n else 40).drop(columns="job") for n in range(sites)]
    tables[0]["ill"] = ["yes"] * 10 + ["no"] * 30  # of whom a few are held out
    analysed(tables, "strategy=newton rounds=10")
    assert f"The table is of {rows}" in caplog.text


@given(st.integers(5, 60), st.integers(0, 99))
def test_smoothing_keeps_only_the_moments_of_each_group(rows, seed):
    values, kinds = np.random.default_rng(seed).normal(size=2 * rows), np.arange(2 * rows) % 2
    found = smoothed(values, kinds, None, 5)
    for kind in (0, 1):
        assert found[kinds == kind].mean() == pytest.approx(values[kinds == kind].mean())
        assert found[kinds == kind].std() == pytest.approx(values[kinds == kind].std())
    assert not np.isin(found, values).any()


def test_smoothing_leaves_auroc_nearly_as_it_is():
    random, labels, errors = np.random.default_rng(0), np.arange(60) % 2, []
    for _ in range(40):
        scores = random.normal(1.5 * labels)
        errors.append(
            roc_auc_score(labels, smoothed(scores, labels, None, 5)) - roc_auc_score(labels, scores)
        )
    assert abs(np.mean(errors)) < 0.003
    assert np.abs(errors).max() < 0.02


def test_under_record_level_privacy_no_count_or_error_depends_on_a_row():
    schema = "columns: {age: {min: 0, max: 100}}\nlabels: [%s]\n"
    private = f"{RUN} task.schema=schema.yaml privacy.unit=record privacy.epsilon=3"

    def told(table, labels="'no', 'yes'"):
        Path("schema.yaml").write_text(schema % labels)
        deployment = installed(patients(0))
        table.to_csv("sites/a.csv", index=False)
        run_on(private, analyst := Analyst(deployment))
        summary = analyst.introduction()["data"]
        [fit] = [r.content for r in analyst.heard if "fitres.num_examples" in r.content]
        counts = [answer["rows"].tolist() for answer in analyst.arrays() if "rows" in answer]
        sizes = [summary[name] for name in ("rows", "validation_rows", "test_rows")]
        return sizes, compat.recorddict_to_fitres(fit, True).num_examples, counts

    changed = patients(0).astype({"age": object})
    changed.loc[3, "age"], changed.loc[4, "ill"], changed.loc[5, "ill"] = "old", "leprosy", ""
    usual = told(patients(0))
    assert usual[:2] == ([72, 8, 20], 72)
    assert told(changed[1:]) == told(changed, "leprosy, plague") == usual
    assert told(patients(0), "leprosy, plague") == usual
