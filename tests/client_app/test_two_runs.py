"""An analyst subtracts what two runs tell, or reads a single update, at a site as it is installed."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from guarded import GuardedGrid, add_lines
from helpers import run_on
from test_default_policy import RUN, Analyst, analysed, installed, patients

import undrift
from conf.compose import compose
from server_app.observers.console import describe_summary
from task.data.examples import Examples
from task.loading.data import load_data
from task.loading.small_cells import without_rare_tokens

PRIVATE = f"{RUN} task.schema=schema.yaml privacy.unit=record privacy.epsilon=3"
SCHEMA = "columns: {dose: {min: -5, max: 5}}\nlabels: ['no', 'yes']\n"


def site_data(table, settings, **own):
    table.drop(columns="name").to_csv("a.csv", index=False)
    data = compose(f"{RUN} task.path=a.csv task.accept=all {settings}".split()).data
    return load_data(replace(data, is_site=True, **{"min_rows": 5, **own}))


def assert_none_differ_by_few(table, runs):
    trained = [{*site_data(table, run).raw.splits["train"].rows.tolist()} for run in runs]
    assert len({*map(frozenset, trained)}) > 1
    for ours, theirs in itertools.combinations(trained, 2):
        assert len(ours ^ theirs) not in range(1, 5)


@pytest.mark.parametrize("split", ["", "stratify=false", "task.time=age"])
def test_no_share_of_validation_rows_singles_anyone_out(split):
    runs = [f"{split} task.validation={rows / 80}" for rows in range(13)]
    assert_none_differ_by_few(patients(0), [*runs, "holdout=false"])


def test_a_small_site_does_not_hold_out_a_few_people():
    data = site_data(patients(0, 18), "")
    assert data.split_sizes == (18, 0, 0)
    assert site_data(patients(0, 18), "", min_rows=1).split_sizes == (13, 1, 4)


def test_no_seed_holds_out_a_small_group_alone():
    table = patients(0).assign(ward=["mayor"] + [*"abcdefghi"] * 11)
    assert_none_differ_by_few(table, [f"task.group=ward seed={seed}" for seed in range(25)])


def test_a_number_to_predict_that_one_person_has_changes_nothing_that_leaves():
    heard = []
    for value in (3.5, 88.0):
        table = patients(0).assign(crp=0.0)
        table.loc[[0, 1, 2, 3], "crp"] = value
        other = patients(1).assign(crp=np.arange(100) / 7)
        analyst = Analyst(installed(table, other, settings=["task.label=crp"]))
        run_on(f"{RUN} task.label=crp task.target=number task.accept=all", analyst)
        heard.append([{n: a[n].tolist() for n in a} for a in analyst.arrays()])
    np.testing.assert_equal(*heard)


def test_a_lone_event_trains_with_the_mean_duration_of_five():
    table = patients(0, 30).assign(ill=[1] + [0] * 29, days=np.arange(30) * 10.0 + 10)
    data = site_data(table, "task.target=survival task.duration=days holdout=false")
    assert data.for_updates.labels[:6].tolist() == [[1, 30], *[[0, 30]] * 4, [0, 60]]


def test_rare_tokens_are_left_out_and_people_are_counted():
    texts = [[7, 8], [7], [9], [8, 7, 8], [9, 9]]
    offsets = np.cumsum([0, *map(len, texts)])
    examples = Examples(
        np.concatenate(texts), np.zeros(5), offsets, people=np.array([0, 1, 2, 3, 2])
    )
    kept = without_rare_tokens(examples, 2)
    assert [t.tolist() for t in np.split(kept.inputs, kept.offsets[1:-1])] == [
        *([7, 8], [7], [0], [8, 7, 8], [0])
    ]


@pytest.mark.parametrize(("min_rows", "is_read"), [(1, True), (5, False)])
def test_an_update_does_not_show_a_word_of_one_persons_text(tokenizer, caplog, min_rows, is_read):
    caplog.set_level("INFO")
    vocabulary = json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"]
    *common, rare = [*vocabulary][1:6]
    notes = [" ".join(words) for words in itertools.product(common, repeat=3)]
    table = pandas.DataFrame({"note": notes, "ill": ["yes", "no"] * 32})
    table.loc[0, "note"] += f" {rare}"
    text = ["task=text", "task.text=note", "task.label=ill"]
    deployment = installed(table, settings=text)
    add_lines(deployment.site(0), f'tokenizer = "{tokenizer}"', f"policy.min_rows = {min_rows}")
    settings = f"{' '.join(text)} task.tokenizer={tokenizer} model=bag rounds=1 holdout=false"
    run_on(f"{settings} out=r", analyst := Analyst(deployment))
    [update] = [answer["update"] for answer in analyst.arrays() if "update" in answer]
    size = (len(update) - 2) // (len(vocabulary) + 2)
    has_moved = update[: len(vocabulary) * size].reshape(-1, size).any(1)
    assert (has_moved[vocabulary[common[0]]], has_moved[vocabulary[rare]]) == (True, is_read)
    assert ("Tokens that too few people have" in caplog.text) != is_read


def test_a_score_says_which_sites_it_lacks_and_the_pooled_run_lacks_the_same():
    thin = patients(0, 60).assign(ill=["yes"] * 10 + ["no"] * 50)
    analysed([thin, patients(1), patients(2), patients(3, 15)], "metric=auroc")
    summary = json.loads(Path("r/summary.json").read_text())
    assert (summary["left_out"]["auroc"], summary["left_out"]["accuracy"]) == (["a", "d"], ["d"])
    assert "auroc/f1 without a, d" in describe_summary(summary)
    assert "test_auroc" in summary["constant"]
    assert "test_accuracy" not in summary["constant"]
    assert "This score leaves out a, d, for" in undrift.compare("r").answer

    simulation = f"{RUN} metric=auroc task.sites=sites task.ignore=[name] init=r rounds=0"
    pooled = run_on(f"{simulation} clients=1")
    assert pooled["left_out"] == summary["left_out"]
    for name in ("test_auroc", "test_f1", "test_accuracy"):
        assert pooled[name] == pytest.approx(summary[name])
    masked = run_on(f"{simulation} clients=4 privacy.secure_aggregation=true")
    assert "auroc/f1 without 2 sites" in describe_summary(masked)


@pytest.mark.parametrize("label", ["", "leprosy"])
def test_under_record_level_privacy_a_row_that_loses_its_label_moves_no_other(label):
    Path("schema.yaml").write_text(SCHEMA)
    table, sides = patients(0).assign(dose=np.arange(100) / 25), []
    for changed in (table, table.assign(ill=table["ill"].mask(table.index == 7, label))):
        data = site_data(changed, PRIVATE, min_rows=1, secret=b"x" * 32)
        sides.append([{*e.take().inputs[:, 0].tolist()} for e in data.raw.splits.values()])
    assert sorted(len(ours ^ theirs) for ours, theirs in zip(*sides, strict=True)) == [0, 0, 1]


def test_a_site_with_a_budget_tells_no_finding_and_splits_by_no_feature(caplog):
    Path("schema.yaml").write_text(SCHEMA)
    deployment = installed(patients(0).assign(dose=77.5))
    with pytest.raises(undrift.BadInputError, match="do not seem to mean the same"):
        run_on(PRIVATE, GuardedGrid(deployment))
    add_lines(deployment.site(0), "policy.max_epsilon = 9")
    assert run_on(PRIVATE, GuardedGrid(deployment))["status"] == "completed"
    assert "Not told to the server" in caplog.text
    for setting in ("task.group=job", "task.time=age", "task.id=job"):
        with pytest.raises(undrift.BadInputError, match=r"only policy\.person may decide"):
            run_on(f"{PRIVATE} {setting}", GuardedGrid(deployment))


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("", "ok"),
        ("policy.min_rows = 2", "UNSAFE: with min_rows under 3"),
        ('policy.features = ["age", "name"]', "UNSAFE: name looks like a name"),
    ],
)
def test_check_does_not_call_an_unsafe_policy_ok(cli, line, verdict):
    site = installed(patients(0)).site(0)
    add_lines(site, line)
    assert f"policy       {verdict}" in cli("deploy", "check", site)[1]
