import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from federated import without_network
from guarded import TABLE, add_lines, audit_of, federation, write_table
from helpers import REPOSITORY, summary_of
from scipy import special

import undrift
from server_app.storage.run_folder import RunFolder
from task.validation.assessment import Assessment
from task.validation.scales import share_of
from undrift.studies.validate.results import Results

NEWTON = [*TABLE.split(), "strategy=newton", "task.accept=all"]
SCHEMA = "columns: {dose: {min: -3, max: 5}, ward: {categories: [a, b, c]}}\nlabels: [ill, well]"
RULE = "task.harmonize={all: {scale: {dose: 2}}}"
FILES = [*NEWTON, "task.sites=data"]


def read(folder):
    return json.loads(Path(folder, "validation.json").read_text())


def write_sites(names="abc"):
    return [write_table(f"data/{name}.csv", seed) for seed, name in enumerate(names)]


def test_a_site_is_scored_by_the_pooled_fit_of_the_others():
    import statsmodels.formula.api as smf
    from sklearn.metrics import roc_auc_score

    *others, own = (pandas.read_csv(f).eval("y = (outcome == 'ill') * 1") for f in write_sites())
    found = undrift.validate(*FILES, "task.positive=ill", out="v")
    risks = smf.logit("y ~ dose + ward", pandas.concat(others)).fit(disp=0).predict(own)
    slope = smf.logit("y ~ x", own.assign(x=special.logit(risks))).fit(disp=0).params["x"]
    site, overall = found["sites"]["c"], found["overall"]
    assert [site[key] for key in ("rows", "auroc", "observed", "expected", "slope")] == (
        pytest.approx([60, roc_auc_score(own.y, risks), own.y.mean(), risks.mean(), slope], 1e-4)
    )
    ends = [overall[f"auroc{end}"] for end in ("_new_low", "_low", "", "_high", "_new_high")]
    assert ends == sorted({*ends})
    assert found == read("v")
    assert "overstates the risk of outcome=ill at c (" in str(found)
    assert undrift.validate(*FILES, "task.positive=ill", out="v") == found  # it trains nothing anew


@pytest.mark.parametrize("is_one_file", [False, True])
def test_nothing_of_a_site_enters_the_training_without_it(is_one_file):
    def trained(out, **changes):
        tables = {f.stem: pandas.read_csv(f) for f in write_sites()}
        tables["b"] = tables["b"].assign(**changes)
        tables["b"].to_csv("data/b.csv", index=False)
        pandas.concat(t.assign(site=n) for n, t in tables.items()).to_csv("all.csv", index=False)
        data = ["task.sites=data"]
        if is_one_file:
            data = ["task.path=all.csv", "partition=natural", "partition.column=site"]
        found = undrift.validate(*TABLE.split(), *data, "rounds=1", "task.accept=all", out=out)
        folder = Path(out, "without/2-b")
        assert not [f for f in folder.rglob("*.*") if b"zebra" in f.read_bytes()]
        signature = RunFolder(folder).read().participants.signature
        return found["sites"], signature, summary_of(folder)["weights_sha256"]

    sites, *model = trained("v")
    changed, *same = trained("w", dose=np.arange(60) * 1.5, ward=["zebra", "a", "a"] * 20)
    assert model == same
    assert (changed["b"]["rows"], changed["a"]["loss"] != sites["a"]["loss"]) == (60, True)


def test_a_federation_gives_what_its_files_do(cli):
    deployment = federation([*"abc"])
    with without_network(deployment):
        status, printed = cli("deploy", "validate", "fed", *NEWTON, "out=real")
        assert status == 0, printed
        next_step = shlex.split(cli.out.partition("To train on every site: undrift ")[2])
        assert cli(*next_step)[0] == 0
    local = undrift.validate(*FILES)
    assert (read("real")["sites"], read("real")["overall"]) == (local["sites"], local["overall"])
    sent = [entry["sent"] for entry in audit_of(deployment.site(0))]
    assert sent.count("a model's scores and calibration on all rows, with intervals") == 1


@pytest.mark.slow
def test_under_masking_there_is_only_the_summary():
    deployment = federation([*"abcd"], "policy.secure_aggregation = true")
    settings = [*TABLE.split(), "rounds=1", "task.accept=all"]
    with without_network(deployment):
        found = undrift.validate(*settings, "privacy.secure_aggregation=true", federation="fed")
    plain = undrift.validate(*settings, "task.sites=data")["sites"].values()
    assert (found["sites"], found["overall"]["rows"]) == ({}, 240)
    assert found["overall"]["loss"] == pytest.approx(
        np.prod([s["loss"] for s in plain]) ** 0.25, 1e-3
    )
    assert "(a new site)" in str(found)
    sent = [e["sent"] for e in audit_of(deployment.site(0)) if "calibration" in e["sent"]]
    assert [text.endswith(", masked") for text in sent] == [True]


def test_record_privacy_is_refused_at_real_sites_before_any_is_asked(cli):
    deployment = federation([*"abc"])
    Path("schema.yaml").write_text(SCHEMA)
    private = [
        *TABLE.split(),
        "privacy.unit=record",
        "privacy.epsilon=8",
        "task.schema=schema.yaml",
    ]
    with without_network(deployment):
        status, printed = cli("deploy", "validate", "fed", *private)
        assert (status, "nothing is run or charged" in printed) == (2, True)
        assert not (deployment.site(0) / "audit.jsonl").exists()
        undrift.run(*TABLE.split(), "task.sites=data", "task.accept=all", rounds=1, out="r")
        status, printed = cli("deploy", "score", "fed", "r", *private[-3:], "out=s")
    assert status == 0, printed
    assert not Path("s/validation.json").exists()
    assert '"scores"' in (deployment.site(0) / "ledger.jsonl").read_text()
    simulated = undrift.validate(*private, "task.sites=data", "task.accept=all", rounds=1)
    assert "The scores are exact, and outside it" in str(simulated)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("strategy=local", "whole global model"),
        ("strategy=fedper model=mlp", "whole global model"),
        ("privacy.noise=1", "privacy.unit=client hides"),
        ("privacy.secure_aggregation=true", "4 or more"),
        ("task.sites=[data/a.csv]", "2 or more"),
    ],
)
def test_what_cannot_be_validated_is_refused_before_training(cli, settings, cause):
    write_sites()
    sites = [] if "task.sites" in settings else ["task.sites=data"]
    status, printed = cli(
        "validate", *TABLE.split(), *sites, "task.accept=all", *settings.split(), "out=v"
    )
    assert (status, cause in printed, Path("v").exists()) == (2, True, False), printed


def test_a_model_that_has_seen_the_sites_is_no_start(cli):
    write_sites()
    undrift.run(*FILES, out="r")
    assert "init was trained on these sites" in cli("validate", *FILES, "init=r")[1]


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ("task.label=kind", ["accuracy", "auroc"]),
        ("task.label=count task.target=number", ["rmse", "r2", "observed", "slope"]),
        ("task.label=tags task.target=labels", ["micro_f1"]),
        ("task.label=count task.target=counts.Poisson", ["loss"]),
        (
            "task.label=died task.target=survival task.duration=days",
            ["c_index", "observed", "slope"],
        ),
    ],
)
def test_every_objective_is_validated_and_scored(settings, scores):
    random = np.random.default_rng(0)
    shutil.copy(REPOSITORY / "examples/counts.py", ".")
    Path("data").mkdir()
    for name in "ab":
        x, noise = random.normal(size=(2, 60))
        table = {"x": x, "kind": np.array([*"uvw"])[np.digitize(x + noise, [-0.5, 0.5])]}
        table |= {"count": random.poisson(np.exp(x + 1)), "died": (noise > -0.5) * 1}
        table |= {"days": random.exponential(np.exp(-x)), "tags": np.where(x > noise, "p;q", "q;r")}
        pandas.DataFrame(table).to_csv(f"data/{name}.csv", index=False)
    common = "task=table task.sites=data task.use=[x] task.accept=all model=linear rounds=1"
    found = undrift.validate(*common.split(), *settings.split(), out="v")
    site, alone = found["sites"]["b"], undrift.score("v/without/2-b", "data/b.csv")["sites"]["b"]
    for name in scores:
        assert site[f"{name}_low"] < site[name] < site[f"{name}_high"]
        assert found["overall"][f"{name}_new_low"] is None
    assert alone[scores[0]] == pytest.approx(site[scores[0]], rel=0.02)


def test_a_file_is_scored_on_the_rows_that_the_model_has_not_seen(cli):
    write_sites("ab")
    run, new = undrift.run(*FILES, "policy.min_rows=1", out="r"), write_table("<b>new.csv", 2)
    found = undrift.score(run, new)
    predicted = run.predict(new)["label"] == pandas.read_csv(new)["outcome"]
    assert (found["overall"]["rows"], found["overall"]["accuracy"]) == (60, predicted.mean())
    assert "<b>new" not in (found.path / "report.html").read_text()

    pandas.read_csv(new)[:3].to_csv("few.csv", index=False)
    assert (
        undrift.score(undrift.run(*FILES, "strategy=fedavg", rounds=1), "few.csv")["overall"][
            "rows"
        ]
        == 3
    )

    shutil.copy("data/a.csv", "copy.csv")
    held_out = 60 - run.summary["sites"]["a"]["train_rows"]
    assert undrift.score(run, "copy.csv")["overall"]["rows"] == held_out
    write_table("data/a.csv", 7)
    status, printed = cli("score", "r", "data/a.csv")
    assert (status, "add holdout=false" in printed) == (2, True)
    assert cli("score", "r", "data/a.csv", "holdout=false", "out=s")[0] == 0
    assert read("s")["sites"]["a"]["rows"] == 60
    pandas.read_csv(new).replace("ill", "poorly").to_csv("odd.csv", index=False)
    assert "the label 'poorly'" in cli("score", "r", "odd.csv")[1]


def test_sites_are_scored_on_the_rows_that_the_model_has_not_seen(cli):
    deployment = federation([*"abc"], "policy.min_rows = 1")
    with without_network(deployment):
        assert cli("deploy", "run", "fed", "--sites", "a,b", *NEWTON, "out=r")[0] == 0
        status, printed = cli("deploy", "score", "fed", "r", "out=s")
        assert (status, "newton has" in printed) == (0, True), printed
        trained = {name: 60 - site["train_rows"] for name, site in summary_of("r")["sites"].items()}
        assert {n: site["rows"] for n, site in read("s")["sites"].items()} == trained | {"c": 60}
        assert list(deployment.site(2).glob("state/*/model"))
        alone = undrift.score("r", "data/c.csv")["sites"]["c"]
        assert read("s")["sites"]["c"]["auroc"] == pytest.approx(alone["auroc"])

        assert (
            cli("deploy", "run", "fed", *NEWTON, RULE, "out=ruled")[0] == 0
        )  # whose digests differ
        assert undrift.score("ruled", "data/a.csv")["overall"]["rows"] == trained["a"]

        hint = shlex.split(cli("resume", "r")[1].partition("resume it there: undrift ")[2])
        assert (hint[2], cli(*hint)[0]) == (str(Path("fed").resolve()), 0)

        pandas.concat(map(pandas.read_csv, ["data/a.csv", "data/c.csv"])).to_csv(
            "more.csv", index=False
        )
        add_lines(deployment.site(0), f'data = "{Path("more.csv").resolve()}"')
        status, printed = cli("deploy", "score", "fed", "r")
        assert (status, "a trained this model, on other data" in printed) == (2, True)


def test_the_summary_reaches_a_limit_that_most_sites_are_at():
    objective = undrift.Classes(["well", "ill"], has_event=True)
    objective.task = None
    shares = {"a": 1.0, "b": 1.0, "c": 0.9}
    sites = {n: Assessment(50, {"specificity": share_of(p, 50)}) for n, p in shares.items()}
    overall = Results.of(objective, sites).document([])["overall"]
    assert (
        0 < overall["specificity_low"] < overall["specificity"] < overall["specificity_high"] == 1
    )


@pytest.mark.slow
def test_the_intervals_hold_the_truth():
    benchmark = runpy.run_path(str(REPOSITORY / "benchmarks/validation_coverage.py"))
    world = benchmark["World"]("few", rows=(100, 150, 200, 300))
    studies = [benchmark["study"](world, seed) for seed in range(40)]
    for by_score in benchmark["held"](world, studies).values():
        assert np.mean(np.concatenate([*by_score.values()])) >= 0.93
