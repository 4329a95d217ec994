"""`undrift choose` from files to an answer."""

import copy
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import REPOSITORY
from test_every_task import sites_for
from tiny_models import tiny

import undrift
from undrift.report import choice_plots, decision
from undrift.studies.choose import command
from undrift.studies.choose.candidates import CandidateSet
from undrift.studies.choose.jobs import Job, work
from undrift.studies.choose.preset import by_key, read_preset

TABLE = ["task=table", "task.label=y", "model=linear", "rounds=2", "local.batch_size=64"]
NAMES = ["north", "odd", "south"]


def write_sites(folder, names=NAMES):
    """The label is the sign of `a`, and at the site `odd` it is the opposite."""
    random = np.random.default_rng(0)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        a = random.normal(size=150)
        y = np.where((a > 0) != (name == "odd"), "yes", "no")
        frame = pandas.DataFrame({"a": a + 3, "b": random.normal(size=150), "y": y})
        frame.to_csv(Path(folder, f"{name}.csv"), index=False)
    return f"task.sites={folder}"


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choice")
    (folder / "mine.yaml").write_text(
        """
        arguments: ["local.lr*=0.0001,30"]
        candidates:
          fedavg: {arguments: [strategy=fedavg]}
          tuned: {arguments: [strategy=fedavg, personal.finetune=true]}
          for_many: {arguments: [strategy=scaffold], at_least: {clients: 50}}
        trees: [{max_iter: 3}]
        """
    )
    arguments = [*TABLE, write_sites(folder / "sites"), f"candidates={folder / 'mine.yaml'}"]
    choice = undrift.choose(*arguments, out=folder / "out", workers=1, budget="1h", margin=0.15)
    return choice, arguments, folder / "out"


def test_a_site_whose_labels_conflict_makes_the_personal_method_win(chosen):
    choice, _, out = chosen
    assert choice.items() <= json.loads((out / "choice.json").read_text()).items()
    assert (choice["winner"]["name"], choice["metric"]) == ("tuned", "accuracy")
    scores, versus = choice["scores"], choice["versus"]
    assert scores.keys() == {"fedavg", "tuned", "alone", "pooled", "pooled_trees", "constant"}
    assert min(scores["tuned"], scores["alone"]) > 0.9 > 0.7 > scores["fedavg"]
    assert versus.keys() == scores.keys() - {"tuned"} | {"runner_up"}
    for name in ("fedavg", "pooled", "constant"):
        assert versus[name]["verdict"] == "better"
        assert versus[name]["gain"] == pytest.approx(scores["tuned"] - scores[name])
    assert "the number of clients is 3" in choice["left_out"]["for_many"]
    assert [trial["picked"] for trial in choice["methods"]["alone"]["trials"]] == [0, 5]
    assert len(choice["answer"]) == 3
    assert (versus["alone"]["verdict"], choice["is_decided"]) == ("equivalent", True)
    assert choice.answer.startswith("Federating gains you little")


def test_a_score_is_the_mean_over_sites_and_each_has_its_gain(chosen):
    choice = chosen[0]
    sites = choice["sites"]
    assert {name: site["rows"] for name, site in sites.items()} == dict.fromkeys(NAMES, 150)
    assert np.mean([s["winner"] for s in sites.values()]) == pytest.approx(
        choice["winner"]["score"]
    )
    for site in sites.values():
        assert site["low"] < site["gain"] < site["high"]
        assert site["gain"] == pytest.approx(site["winner"] - site["alone"])
    for name, site in sites.items():
        share = (pandas.read_csv(chosen[2].parent / "sites" / f"{name}.csv").y == "yes").mean()
        assert site["observed"] == pytest.approx(share)
        assert 0 < abs(site["expected"] - share) < 0.1


def test_the_winner_is_what_its_overrides_train_and_its_commands_work(chosen, cli):
    choice = chosen[0]
    again = undrift.run(*choice["winner"]["overrides"])
    assert again.summary["weights_sha256"] == choice.run.summary["weights_sha256"]
    commands = {name: shlex.split(text)[1:] for name, text in choice["commands"].items()}
    Path("FILE").write_text("a,b\n6,0\n")
    assert cli(*commands["predict"])[1].splitlines()[1].startswith("yes")
    assert commands["deploy_init"] == ["deploy", "init", "federation", "--sites", ",".join(NAMES)]
    assert commands["deploy_run"][3:] == [
        each for each in choice["winner"]["overrides"] if not each.startswith("task.sites")
    ]


def test_repeating_the_command_reruns_only_what_is_lost(chosen, cli, monkeypatch):
    choice, arguments, out = chosen
    shutil.copytree(out, "out")
    Path("out/splits/1-0.npz").write_bytes(b"cut short")
    jobs = []
    monkeypatch.setattr(command, "work", lambda job: jobs.append(job) or work(job))
    status, printed = cli("choose", *arguments, "out=out", "workers=1", "--margin=0.15")
    assert (status, [(job.name, job.split) for job in jobs]) == (0, [("fedavg", 1)])
    assert json.loads(Path("out/choice.json").read_text())["versus"] == choice["versus"]
    assert choice["answer"][0] in " ".join(printed.split())
    status, printed = cli("choose", *arguments, "--trials=1", "out=out")
    assert (status, "among other settings" in printed) == (2, True)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("constant", {"verdict": "equivalent"}, "Nothing beats a constant"),
        ("alone", {"high": 0.004}, "Federating gains you little; if you federate, use tuned"),
        ("alone", {"verdict": "worse"}, "the sites do better alone"),
        (
            "alone",
            {"gain": -0.02, "low": -0.03, "high": -0.01, "verdict": "worse"},
            "and loses to training alone by 2.0 (1.0 to 3.0)",
        ),
    ],
)
def test_the_sentences_follow_from_the_file(chosen, name, change, words):
    choice = copy.deepcopy(dict(chosen[0]))
    assert decision.sentences(choice) == choice["answer"]
    choice["versus"]["alone"] |= {"high": 0.5, "verdict": "undecided"}
    choice["versus"][name] |= change
    assert words in " ".join(decision.sentences(choice))


@pytest.mark.parametrize(
    ("name", "words"), [("fedavg", "the badly calibrated fedavg"), ("tuned", "beware that it")]
)
def test_the_answer_says_who_is_badly_calibrated(chosen, name, words):
    choice = copy.deepcopy(dict(chosen[0]))
    choice["methods"]["fedavg"]["is_improving"] = False
    worst = {"site": "odd", "observed": 0.42, "expected": 0.65, "is_off": True}
    choice["methods"][name]["calibration"] = worst
    answer = " ".join(decision.sentences(choice))
    assert words in answer
    detail = answer + " ".join(decision.notes(choice))
    assert "expects a risk of 65% at odd, where 42% is observed" in detail


def test_a_private_choice_shows_its_epsilon_beside_references_without_privacy(chosen):
    choice = copy.deepcopy(dict(chosen[0]))
    for name in ("fedavg", "tuned"):
        choice["methods"][name]["epsilon"] = 2.5
    assert "training alone without privacy" in decision.sentences(choice)[1]
    words = " ".join(decision.notes(choice))
    assert ("ε = 2.5" in words, "pooled rows are without privacy" in words) == (True, True)
    traces = {t["name"]: t for t in choice_plots.decision_plots(choice)[-1]["figures"][0]["data"]}
    assert (traces["tuned"]["x"], len(traces["pooled, no privacy"]["x"])) == ([2.5], 2)


def field_of(*arguments, trials=1):
    return CandidateSet(by_key(arguments, {}), read_preset("default"), trials)


def test_a_candidate_that_names_no_strategy_can_be_picked_by_its_own_name():
    Path("mine.yaml").write_text("candidates: {robust: {arguments: [aggregator=median]}}")
    given = by_key(["strategy=robust,scaffold"], {})
    picked = CandidateSet(given, read_preset("mine.yaml"), 1).candidates
    parts = {
        n: (e.trials[0].strategy["name"], e.trials[0].aggregator["name"]) for n, e in picked.items()
    }
    assert parts == {"robust": ("fedavg", "median"), "scaffold": ("scaffold", "mean")}


def first_split(field, name):
    entrant = (field.candidates | field.references)[name]
    job = Job(
        name, 0, field.problem, dict(enumerate(entrant.trials)), field.is_cross_validated, Path()
    )
    return work(replace(job, most_rounds=entrant.most_rounds))


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=local",
        "privacy.secure_aggregation=true task.standardize=false",
        "local.class_weights=balanced",
    ],
)
def test_a_sites_score_is_the_one_that_it_reports_itself(settings):
    arguments = [*TABLE, write_sites("s"), "metric=loss", "strategy=fedavg", *settings.split()]
    frame = pandas.read_csv("s/odd.csv")
    frame.assign(a=frame.a.where(frame.b > 0)).to_csv("s/odd.csv", index=False)
    field = field_of(*arguments)
    scores = first_split(field, *field.candidates).scored.scores
    run = undrift.run(*arguments)
    if "privacy" in settings:  # which withholds the scores
        run = undrift.run(*arguments, "privacy.secure_aggregation=false", rounds=0, init=run.path)
    sites = run.summary["sites"].values()
    assert scores == pytest.approx([site["test_loss"] for site in sites], 1e-4)


def test_the_references_are_free_of_all_that_only_a_federation_has():
    field = field_of("strategy=fedavg", "privacy.noise=1", "privacy.clip=2", "experiment=digits")
    assert field.candidates["fedavg"].trials[0].fraction == 0.5
    for name in ("alone", "pooled"):
        config = field.references[name].trials[0]
        assert (config.egress.is_unrestricted, config.fraction, config.rounds) == (True, 1, 30)


def test_a_pretrained_model_is_tuned_with_the_optimiser_that_its_rates_are_for(news, tokenizer):
    model = tiny("bert", tokenizer).split()
    field = field_of("task=ag_news", f"task.path={news}", *model, "strategy=fedavg")
    for entrant in (field.candidates["fedavg"], *map(field.references.get, ["alone", "pooled"])):
        assert (entrant.trials[0].local.optimizer, entrant.trials[0].local.lr) == ("adamw", 5e-5)


def test_test_rows_never_steer_tuning():
    outcomes = []
    for flip in (False, True):
        write_sites(f"{flip}", ["train", "odd" if flip else "test"])
        if flip:
            Path("True/odd.csv").rename("True/test.csv")
        field = field_of(*TABLE, f"task.path={flip}", "clients=2", "strategy=fedavg", trials=3)
        outcomes.append(first_split(field, "fedavg"))
    assert field.has_fixed_test
    assert outcomes[0].facts["trial"] == outcomes[1].facts["trial"]
    assert sum(outcome.scored.scores[0] for outcome in outcomes) == pytest.approx(1)


def test_five_splits_test_every_row_once():
    field = field_of(*TABLE, write_sites("s"), "strategy=fedavg")
    jobs = [Job("constant", n, field.problem, {}, True, Path()) for n in range(5)]
    assert sum(work(job).scored.rows for job in jobs).tolist() == [150] * 3
    configs = [job.on_split(field.problem) for job in jobs]
    assert [(c.seed, c.fold, c.data.seed) for c in configs] == [(n, n, 0) for n in range(5)]


def test_the_candidates_suit_the_data_and_the_fixed_settings():
    skewed = field_of("partition.alpha=0.1", "model=mlp", "codec=quantize")
    assert {"fedavg", "scaffold", "fedavg_ridge"} <= skewed.candidates.keys()
    assert {t.codec.name for each in skewed.candidates.values() for t in each.trials} == {
        "quantize"
    }
    assert skewed.left_out["newton"] == "it needs model=linear, and yours is mlp"
    assert "rows" in skewed.left_out["feddyn_ridge"]
    alike = field_of("partition=iid", "privacy.noise=1")
    assert "label skew" in alike.left_out["scaffold"]
    assert "privacy.noise" in alike.left_out["newton"]


def test_the_model_is_a_candidate_unless_it_is_fixed():
    table = ["task=table", "task.label=y", write_sites("s"), "strategy=fedavg,newton_intercepts"]
    field = field_of(*table)
    exact, alone = field.candidates["newton_intercepts"].trials[0], field.references["alone"].trials
    assert (exact.model.name, exact.site_effect) == ("linear", "intercept")
    assert [trial.model.name for trial in alone] == ["mlp", "linear"]
    assert [*field_of(*table, "model.hidden=4").candidates] == ["fedavg"]


def test_a_baseline_trains_until_validation_stops_improving_unless_the_rounds_are_given():
    slow = ["clients=2", "strategy=fedavg", "local.steps=1", "local.lr=0.1", "partition=iid"]
    short, long = (first_split(field_of(*slow, *more), "fedavg") for more in (["rounds=20"], []))
    assert (short.facts["rounds"], short.facts["is_improving"]) == (20, True)
    assert 40 < long.facts["rounds"] <= 100
    assert long.scored.scores > short.scored.scores + 0.05


def test_a_spent_budget_leaves_one_trial_of_what_an_answer_needs(monkeypatch):
    monkeypatch.setattr("undrift.report.writing.write_report", lambda *_: None)  # takes seconds
    arguments = [*TABLE, write_sites("s"), "strategy=fedavg,scaffold", "out=out"]
    choice = undrift.choose(*arguments, budget=0.01, workers=1)
    assert choice["scores"].keys() == {"fedavg", "alone", "constant"}
    assert choice["left_out"]["scaffold"] == "the budget ended first"
    assert choice["methods"]["fedavg"]["trials"][0]["picked"] == 1
    assert (choice["is_decided"], str(choice).endswith(choice["command"])) == (False, True)
    assert len([*Path("out/splits").glob("*.npz")]) == 1  # a repeat tunes the others in full


def test_a_settled_trial_that_falls_short_gives_way_to_its_runner_up():
    field = field_of(*TABLE, write_sites("s"), "strategy=local", "local.lr=1e-9,3", trials=2)
    trials = dict(enumerate(field.candidates["local"].trials))
    job = Job("local", 1, field.problem, trials, True, Path())
    picks = [work(replace(job, settled_score=score)).facts["trial"] for score in (0.1, 0.95)]
    assert picks == [0, 1]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fedavg_ridge", []),
        ("feddyn_ridge", []),
        ("feddyn_finetuned", ["local.batch_size=1000"]),  # smaller batches come in another order
    ],
)
def test_refitting_or_fine_tuning_a_shared_run_is_as_with_its_own(tmp_path, name, settings):
    source = name.split("_")[0]
    both = f"strategy={source},{name}"
    field = field_of(*TABLE, write_sites("s"), "metric=loss", both, *settings)
    [plain], [later] = (each.trials for each in field.candidates.values())
    assert field.candidates[name].follows == source
    job = Job(name, 1, field.problem, {0: later}, True, tmp_path)
    own, shared = work(job), work(replace(job, kept=tmp_path / "kept", shared={0: plain}))
    assert shared.scored.scores == pytest.approx(own.scored.scores)
    assert shared.facts["bytes"] == pytest.approx(own.facts["bytes"], 0.1)
    assert shared.facts["rounds"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--budget soon", "such as 90s"),
        ("--margin 2", "is a fraction"),
        ("--trials 0", "--trials must be"),
        ("fold=1", "takes no fold"),
        ("clients=1", "two clients"),
        ("task.validation=0", "validation"),
        ("partition.alpha=0.1,1", "one problem at a time"),
        ("privacy.epsilon=1,2", "least privacy"),
        ("strategy=fedavg strategy.mu=1", "strategy.mu"),
        ("strategy=nosuch", "nosuch"),
        ("candidates=none.yaml", "cannot read"),
        ("candidates=bad.yaml", "bad.yaml"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, arguments, words):
    Path("bad.yaml").write_text("candidates: {a: {arguments: [], at_least: {luck: 1}}}")
    status, printed = cli("choose", "strategy=fedavg", "out=out", *arguments.split())
    assert (status, words in printed, Path("out").exists()) == (2, True, False), printed


@pytest.mark.slow
def test_workers_change_nothing(chosen):
    choice, arguments, _ = chosen
    assert undrift.choose(*arguments, workers=2, margin=0.15)["versus"] == choice["versus"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "metric", "references"),
    [
        ("labels", "micro_f1", {"pooled_trees"}),
        ("series", "rmse", {"pooled_trees", "constant"}),
        ("generate", "perplexity", set()),
    ],
)
@pytest.mark.usefixtures("one_split")
def test_every_kind_of_target_gets_an_answer(tokenizer, kind, metric, references):
    settings = f"{sites_for(kind, tokenizer)} task.sites=sites rounds=2 personal.epochs=1"
    choice = undrift.choose(*settings.split(), trials=1, workers=1)
    assert (choice["metric"], choice["splits"], len(choice["sites"])) == (metric, 1, 4)
    assert {"fedavg", "fedavg_finetuned", "alone", "pooled", *references} <= choice["scores"].keys()
    assert ("huggingface" in choice["commands"]["export"]) == (kind == "generate")


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["client", "record"])
@pytest.mark.usefixtures("one_split")
def test_only_the_candidates_are_private(unit):
    Path("public.yaml").write_text(
        "{columns: {a: {min: 0, max: 6}, b: {min: -3, max: 3}}, labels: ['no', 'yes']}"
    )
    private = [f"privacy.unit={unit}", "privacy.epsilon=2", "task.schema=public.yaml"]
    private += ["privacy.min_signal=0"] * (unit == "client")
    choice = undrift.choose(*TABLE, write_sites("s"), *private, trials=1, workers=1)
    assert {"fedavg", "alone", "pooled", "pooled_trees"} <= choice["methods"].keys()
    for method in choice["methods"].values():
        assert method.get("epsilon") == (pytest.approx(2, 0.2) if method["is_candidate"] else None)
    assert "without privacy" in choice.answer
    assert choice.answer.startswith("On the evidence so far, use")
    assert f"task.schema={Path('public.yaml').absolute()}" in choice["winner"]["overrides"]


@pytest.mark.slow
def test_make_run_is_decided(cli):
    [line] = (x for x in (REPOSITORY / "Makefile").read_text().splitlines() if "choose" in x)
    assert cli(*shlex.split(line)[1:], "--budget", "1h", "out=out")[0] == 0
    choice = json.loads(Path("out/choice.json").read_text())
    assert (choice["is_decided"], choice["versus"]["fedavg"]["verdict"]) == (True, "better")
    assert choice["scores"]["fedavg"] > 0.94  # its usual 30 rounds give about 0.9
    assert f"Use {choice['winner']['name']}," in (REPOSITORY / "README.md").read_text()
