"""`task.sites`, sites' names and scores, and the models that a run leaves."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import data_for, metrics_of, run_on, summary_of
from safetensors.numpy import load_file
from sklearn import metrics

import undrift
from conf.compose import compose
from server_app import run_loop
from task.loading.sites import site_paths
from undrift.engines.local import LocalGrid

NAMES = ["Köln", "east", "west.2024"]
TASK = "task=table task.positive=ill task.id=id model=linear"
SITES = f"{TASK} task.sites=data"


@pytest.fixture
def frames():
    Path("data").mkdir()
    random, frames = np.random.default_rng(0), {}
    for n, name in enumerate(NAMES):
        dose, ward = random.normal(n, 1, 60).round(2), random.choice([*"abc"][n // 2 :], 60)
        label = np.where(dose + random.normal(0, 0.7, 60) > 0.5 + n / 2, "ill", "well")
        ids = [f"0{n}{row}" for row in range(60)]
        frame = pandas.DataFrame({"id": ids, "dose": dose, "ward": ward, "label": label})
        frames[name] = frame.assign(age=random.integers(20, 80, 60)) if n else frame
        frames[name].to_csv(f"data/{name}.csv", index=False)
    return frames


def run(settings):
    return undrift.run(*settings.split())


def rows_tested(name):
    data = data_for(*TASK.split(), f"task.path=data/{name}.csv", "task.validation=0")
    return sorted({*range(60)} - {*data.raw.splits["train"].rows})


@pytest.mark.parametrize("settings", ["strategy=scaffold", "strategy=fedper model=mlp"])
def test_the_same_files_give_the_same_run_simulated_and_deployed(frames, settings, cli):
    settings = f"{SITES} {settings} rounds=2"
    status, printed = cli("run", *settings.split(), "out=simulated")
    assert status == 0
    assert printed.count("site Köln lacks the columns age, which count as missing there") == 1
    shutil.move("data", "elsewhere")
    nodes = [
        {"partition-id": n, "name": name, "state": f"s{n}", "data": f"elsewhere/{name}.csv"}
        for n, name in enumerate(NAMES)
    ]
    deployed, simulated = run_on(f"{settings} out=r", LocalGrid(nodes)), summary_of("simulated")
    assert deployed["weights_sha256"] == simulated["weights_sha256"]
    assert deployed["sites"] == simulated["sites"]
    assert list(deployed["sites"]) == NAMES


@pytest.mark.parametrize("settings", ["strategy=fedavg", "strategy=local", "clients=1"])
def test_each_site_gets_the_scores_of_its_own_test_rows(frames, settings):
    done, everyone = run(f"{SITES} {settings} policy.min_rows=1 rounds=2"), []
    for name, frame in frames.items():
        test, site = frame.iloc[rows_tested(name)], done.summary["sites"][name]
        risk = done.predict(test, client=None if settings == "clients=1" else name)["risk"]
        assert list(risk.index) == list(test.index)
        ill = test["label"] == "ill"
        assert (site["rows"], site["test_rows"]) == (60, 12)
        assert site["test_accuracy"] == pytest.approx(metrics.accuracy_score(ill, risk > 0.5))
        assert site["test_brier"] == pytest.approx(metrics.brier_score_loss(ill, risk))
        assert site["test_auroc"] == pytest.approx(metrics.roc_auc_score(ill, risk), abs=0.02)
        everyone += list(ill)
    well, ill = np.sum(json.loads((done.path / "partition.json").read_text())["label_counts"], 0)
    assert done.summary["constant"]["test_accuracy"] == np.mean(np.equal(everyone, ill > well))


def test_pooling_the_sites_keeps_their_scaling(frames):
    pooled, apart = (run(f"{SITES} rounds=0 {more}").path for more in ("clients=1", ""))
    rosters = [json.loads((path / "partition.json").read_text()) for path in (pooled, apart)]
    assert rosters[0]["signature"] == rosters[1]["signature"]
    assert [*rosters[0]["label_counts"][0], 0] == np.sum(rosters[1]["label_counts"], 0).tolist()


def test_a_client_is_found_by_name_or_number_and_predictions_carry_the_id(frames, cli):
    run(f"{SITES} strategy=local rounds=1 out=r")
    by_name, by_number, other = (
        cli("predict", "r", "data/east.csv", "--probabilities", "--client", client)[1]
        for client in ("East", 1, 2)
    )
    assert by_name == by_number != other
    table = pandas.read_csv(io.StringIO(by_name), nrows=len(frames["east"]), dtype={"id": str})
    assert list(table)[:4] == ["label", "probability", "risk", "id"]
    assert list(table["id"]) == list(frames["east"]["id"])
    assert list(table["probability_ill"]) == list(table["risk"])
    assert table.filter(like="probability_").sum(axis=1).to_numpy() == pytest.approx(1, abs=2e-6)
    assert "its clients are Köln, east" in cli("predict", "r", "data/east.csv", "--client", "x")[1]


def test_a_column_of_sites_names_the_clients_whatever_its_case(frames):
    pooled = pandas.concat([f.assign(site=name) for name, f in frames.items()], ignore_index=True)
    pooled.loc[60:70, "site"] = " EAST "
    pooled.to_csv("all.csv", index=False)
    natural = f"{TASK} task.path=all.csv partition=natural partition.column=site rounds=1"
    sites = run(natural).summary["sites"]
    assert {name: (s["rows"], s["test_rows"]) for name, s in sites.items()} == dict.fromkeys(
        NAMES, (60, 12)
    )


def test_a_folder_a_pattern_and_a_list_name_the_same_sites():
    folder = Path("study [2024]").resolve()
    (folder / "c").mkdir(parents=True)
    for name in ("b.csv.gz", "a.b.xlsx", "~$a.b.xlsx", "README.txt", ".DS_Store"):
        (folder / name).touch()
    listed = f"[{','.join(str(Path(name).resolve()) for name in ('x/c', 'x/a.b.xlsx', 'x/b.*'))}]"
    Path("x").symlink_to(folder)
    for given in (folder, folder / "*", listed):
        paths = site_paths(compose(["task=table", f"task.sites={given}"]).site_files)
        assert [(n, p.name) for n, p in paths.items()] == [
            ("a.b", "a.b.xlsx"),
            ("b", "b.csv.gz"),
            ("c", "c"),
        ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("clients=2", "task.sites has 3 sites"),
        ("task.path=data/east.csv", "give one or the other"),
        ("partition=iid", "task.sites replaces partition"),
        ("task.sites=data/*.tsv", "finds nothing"),
        ("task.sites=[data/east.csv,east.csv]", "would both be the site 'east'"),
        ("task.sites=[data/Köln.csv,east.csv]", "site east: "),
        ("task.sites=null", "task.path needs a value, or task.sites"),
        ("metric=rmse", "metric=rmse should be loss, accuracy"),
        ("init=east.csv", "no run folder or safetensors file"),
    ],
)
def test_bad_sites_and_settings_get_one_message_and_leave_nothing(frames, cli, settings, message):
    frames["east"].drop(columns="label").to_csv("east.csv", index=False)
    status, printed = cli("run", *SITES.split(), settings, "out=r")
    assert (status, message in printed, Path("r").exists()) == (2, True, False), printed


def test_a_loader_reads_each_site_and_keeps_its_own_parameter_of_that_name():
    Path("site_loader.py").write_text(
        "import numpy as np\n"
        "def load(path, sites):\n"
        "    rows = np.load(path)[:sites]\n"
        "    return {'train': (rows, rows[:, 0] > 0)}\n"
    )
    Path("arrays").mkdir()
    for n, name in enumerate("ab"):
        np.save(f"arrays/{name}.npy", np.random.default_rng(n).normal(size=(50, 2)))
    done = run("task._target_=site_loader.load task.sites=arrays +task.sites=30 rounds=1")
    assert {name: site["rows"] for name, site in done.summary["sites"].items()} == {
        "a": 30,
        "b": 30,
    }


def test_site_files_resume_after_a_move_and_not_after_an_edit(frames, cli):
    whole = run(f"{SITES} strategy=scaffold rounds=2").summary["weights_sha256"]
    run(f"{SITES} strategy=scaffold rounds=1 out=r")
    shutil.move("data", "moved")
    assert run("resume=r rounds=2 task.sites=moved").summary["weights_sha256"] == whole
    frames["east"][1:].to_csv("moved/east.csv", index=False)
    status, printed = cli("resume", "r", "rounds=3")
    assert (status, "site east: its data differ" in printed) == (2, True)


def test_the_best_round_by_the_metric_is_kept_and_early_stopping_follows_it(frames):
    settings = f"{SITES} metric=brier local.lr=9 task.validation=0.3"
    done = run(f"{settings} early_stopping.patience=2")
    best = int(np.argmin([record["val_brier"] for record in done.metrics])) + 1
    assert (done.summary["best"]["round"], done.summary["rounds"]) == (best, best + 2)
    short = run(f"{settings} rounds={best}")
    assert done.summary["best"]["test_brier"] == short.summary["test_brier"]
    assert done.predict(frames["east"], best=True).equals(short.predict(frames["east"]))
    assert not done.predict(frames["east"]).equals(short.predict(frames["east"]))


def test_an_interrupted_extension_predicts_from_its_checkpoint(frames, cli, monkeypatch):
    run(f"{SITES} rounds=1 out=r")
    expected, play = (
        cli("predict", run(f"{SITES} rounds=2").path, "data/east.csv")[1],
        run_loop.run_round,
    )

    def play_two(config, strategy, federation, number, save):
        if number > 2:
            raise KeyboardInterrupt
        return play(config, strategy, federation, number, save)

    monkeypatch.setattr(run_loop, "run_round", play_two)
    assert (cli("resume", "r", "rounds=9")[0], len(metrics_of("r"))) == (130, 2)
    printed = cli("predict", "r", "data/east.csv")[1]
    assert cli.out == expected.partition("`risk`")[0]
    assert "Using round 2, from its checkpoint" in printed


def test_init_goes_on_from_a_model_with_its_task_labels_and_scaling(frames):
    first = run(f"{SITES} rounds=1 seed=3 out=first")
    assert run("init=first rounds=0").summary["test_loss"] == first.summary["test_loss"]
    tuned = run("init=first task.path=data/Köln.csv clients=1 rounds=0")
    assert tuned.predict(frames["east"]).equals(first.predict(frames["east"]))

    body = "model=mlp strategy=fedbabu rounds=1"  # whose head never leaves its first value
    before = load_file(run(f"{SITES} model=mlp rounds=1 out=mlp").path / "model.safetensors")
    nodes = [
        {"partition-id": n, "state": f"s{n}", "data": f"data/{name}.csv"}
        for n, name in enumerate(NAMES)
    ]
    deployed = run_on(f"init=mlp {body} out=deployed", LocalGrid(nodes))
    simulated = run(f"{SITES} init=mlp/model.safetensors {body} out=simulated")
    assert deployed["weights_sha256"] == simulated.summary["weights_sha256"]
    after = load_file("deployed/model.safetensors")
    assert [np.array_equal(before[name], after[name]) for name in sorted(before)][-3:] == [
        False,
        True,
        True,
    ]
    shutil.rmtree("mlp")
    assert run("resume=simulated rounds=2").summary["rounds"] == 2


def test_a_run_that_ends_in_a_wreck_is_not_completed(frames, cli):
    settings = "task.standardize=false local.lr=3 local.steps=1 max_loss=100 rounds=1 out=r"
    status, printed = cli("run", *SITES.split(), *settings.split())
    assert (status, summary_of("r")["status"], "held-out loss" in printed) == (1, "failed", True)


def test_the_bag_of_words_learns_texts_of_one_word(tokenizer):
    rows = 9 * ["goal,pos"] + ["goal,neg"] + 9 * ["bank,neg"] + ["bank,pos"]
    Path("t.csv").write_text("\n".join(["text,label", *rows * 20]))
    done = run(f"task=text task.path=t.csv task.tokenizer={tokenizer} clients=2 rounds=5")
    assert done.summary["test_accuracy"] > 0.8
    assert done.summary["test_loss"] < 0.5
