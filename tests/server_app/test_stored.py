"""What release 0.1.0 stored opens whole. `write_stored.py` wrote `stored/format-2` with it."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pandas
import pytest
from guarded import GuardedGrid, add_lines
from helpers import run_on

import undrift
from client_app.site.site_config import SiteConfig
from strategies.privacy.ledger import Ledger
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow

STORED = Path(__file__).resolve().parents[1] / "stored/format-2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = ["table", "blanks", "scaffold", "ditto", "finetuned", "private"]
DEPLOYED = ["deployed", "deployed_private"]
OTHER_MODELS = ["blanks --best", "ditto --client=east", "personal", "choice/winner"]
MOVED = {"blanks": "task.path=blanks.csv", "text": "task.path=notes.csv task.tokenizer=tokenizer"}


def upgraded():
    """The stored federation after the changelog's steps for training as before."""
    deployment = Deployment.open(Path("federation"))
    for site in map(deployment.site, deployment.clients()):
        allow(site, site / SiteConfig.read(site).data, ["task.label=outcome", "policy.min_rows=1"])
    return deployment


@pytest.fixture(autouse=True)
def _stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.fixture
def _no_page(monkeypatch):
    monkeypatch.setattr("undrift.cli.training.report", lambda _: None)  # which takes seconds


def chances(run, file, **options):
    columns = run.predict(file, probabilities=True, **options)
    return columns.filter(like="probability_").iloc[:, -1].tolist()


@pytest.mark.parametrize("name", [*RUNS, *DEPLOYED, pytest.param("text", marks=pytest.mark.slow)])
def test_a_run_predicts_and_resumes_as_it_did(name):
    expected, run = EXPECTED[name], undrift.load_run(name)
    found = chances(run, expected["file"], client=expected["client"])
    assert found == pytest.approx(expected["chances"], abs=1e-6)

    if name in DEPLOYED:
        run_on(f"resume={name} rounds=4", GuardedGrid(upgraded()))
    else:
        run_on(f"resume={name} rounds=4 {MOVED.get(name, 'task.sites=hospitals')}")
    run = undrift.load_run(name)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    if "epsilon" in (resumed := expected["resumed"]):  # whose noise depends on every last bit
        assert run.summary["epsilon"] == pytest.approx(resumed["epsilon"], rel=1e-3)
    else:
        assert {key: run.summary[key] for key in resumed} == pytest.approx(resumed, abs=1e-5)
    assert len(chances(run, expected["file"], client=expected["client"])) == 4


@pytest.mark.parametrize(
    "given", ["table", *(pytest.param(n, marks=pytest.mark.slow) for n in OTHER_MODELS)]
)
def test_a_model_is_exported_and_answers_as_predict(cli, given):
    name, *options = given.split()
    assert cli("export", name, "model.onnx", *options)[0] == 0
    rows = pandas.read_csv("new.csv").astype({"age": "float32", "dose": "float32"})
    inputs = {column: rows[column].to_numpy() for column in ("age", "dose", "ward")}
    [found] = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], inputs)
    header, *lines = cli("predict", name, "new.csv", "--probabilities", *options)[1].splitlines()
    place = max(n for n, title in enumerate(header.split(",")) if "probability_" in title)
    assert found[:, 1] == pytest.approx([float(n.split(",")[place]) for n in lines[:4]], abs=1e-5)


def test_a_run_is_adapted_and_started_from(cli):
    assert cli("personalize", "table", "newcomer.csv", "out=again")[0] == 0
    assert cli("predict", "again", "new.csv")[0] == 0
    run = undrift.run("init=table", "task.sites=hospitals", "rounds=0")
    assert chances(run, "new.csv") == pytest.approx(EXPECTED["table"]["chances"], abs=1e-6)


@pytest.mark.usefixtures("_no_page")
def test_a_sweep_is_reported_and_goes_on(cli):
    before = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert undrift.compare("sweep").sweeps
    status, printed = cli(*EXPECTED["sweep"], "--trials=2", "--seeds=1")
    assert (status, printed.count("done before")) == (0, 1)
    assert cli(*EXPECTED["sweep"], "--trials=3", "--seeds=2")[0] == 0
    assert json.loads(Path("sweep/sweep.json").read_text())["trials"][:2] == before
    [problem] = undrift.compare("sweep").problems
    assert [method.seeds for method in problem.methods] == [[1, 2]]


@pytest.mark.usefixtures("_no_page", "one_split")
def test_a_choice_is_reported_and_goes_on(cli):
    before = json.loads(Path("choice/choice.json").read_text())
    assert undrift.compare("choice").answer == " ".join(before["answer"])
    Path("choice/splits/0-1.npz").unlink()
    status, printed = cli(*EXPECTED["choice"])
    assert (status, "tuned scaffold" in printed, "tuned fedavg" in printed) == (0, True, False)
    assert "fedavg 58.3%, scaffold 58.3%" in printed


@pytest.mark.usefixtures("_no_page")
def test_a_comparison_is_reported_and_takes_more_seeds(cli):
    [before] = json.loads(Path("comparison/comparison.json").read_text())["problems"]
    [problem] = undrift.compare("comparison").problems
    assert (problem.metric, problem.label) == (before["metric"], before["label"])
    assert [m.name for m in problem.methods] == [m["name"] for m in before["methods"]]
    words = [word.replace("seed=0,1", "seed=0,1,2") for word in EXPECTED["comparison"]]
    status, printed = cli(*words)
    assert (status, printed.count("done before")) == (0, 4)
    [problem] = undrift.compare("comparison").problems
    assert [method.seeds for method in problem.methods] == [[0, 1, 2]] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("_no_page")
def test_a_method_that_joins_a_comparison_has_that_releases_defaults(cli):
    words = [word.replace("fedavg,", "fedavg,fedlc,") for word in EXPECTED["comparison"]]
    for done in (4, 6):
        status, printed = cli(*words)
        assert (status, printed.count("done before")) == (0, done)
        assert "strategy.absent=1e-08" in printed
    added = undrift.load_run(next(Path("comparison").glob("*fedlc*")))
    assert added.config["strategy"]["absent"] == 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep", "choice", "comparison", "table"])
def test_a_page_is_written(cli, name):
    assert cli("report", name)[0] == 0
    assert ("fedavg" if name == "table" else "scaffold") in Path(name, "report.html").read_text()


def test_a_federation_keeps_its_sites_their_models_and_their_logs(cli):
    assert cli("deploy", "add", "federation", "south")[0] == 0
    assert Deployment.open(Path("federation")).names == dict(
        enumerate(["east", "north", "west", "south"])
    )
    assert "noised scores" in cli("deploy", "logs", "federation/site-east")[1]
    models = Path("federation/site-east/state").glob("*/model")
    found = {cli("predict", folder, "new.csv") for folder in models}
    assert found == {cli("predict", name, "new.csv") for name in DEPLOYED}


def test_a_ledger_still_counts_against_the_budget():
    deployment = upgraded()
    spent = undrift.load_run("deployed_private").summary["epsilon"]
    assert Ledger(deployment.site(0) / "ledger.jsonl").epsilon() == pytest.approx(spent, rel=1e-3)
    add_lines(deployment.site(0), f"policy.max_epsilon = {spent + 0.1}")
    words = "task=table task.label=outcome task.schema=schema.yaml privacy.unit=record"
    with pytest.raises(undrift.BadInputError, match=f"its epsilon from {spent:.2}"[:-1]):
        run_on(f"{words} privacy.noise=2 rounds=2", GuardedGrid(deployment))
