"""`task.target=labels`: several labels for a row."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import torch
from helpers import data_for
from hypothesis import given, strategies
from sklearn.metrics import f1_score

import undrift
from conf.errors import BadInputError
from task.data.nested import as_cell, labels_in
from task.objectives.scoring import scores_of, tally_of

SETS = [["a", "b"], [], ["c"], ["b"], ["a", "b", "c"]] * 4
TABLE = ("task=table", "task.target=labels")


def read(path, *settings):
    data = data_for(*TABLE, f"task.path={path}", *settings)
    return data.signature.classes, data.train.labels.tolist(), data.train.take().inputs.tolist()


def test_every_way_to_write_the_labels_reads_the_same():
    frame = pandas.DataFrame({"x": range(len(SETS)), "label": SETS})
    frame.to_json("lists.jsonl", orient="records", lines=True)
    frame.to_parquet("lists.parquet")
    frame.to_csv("lists.csv", index=False)
    frame.assign(label=[*map(np.array, SETS)]).to_csv("arrays.csv", index=False)
    for name, mark in {"comma": ",", "spaced": "; ", "bar": "|"}.items():
        frame.assign(label=[mark.join(s[::-1]) for s in SETS]).to_csv(f"{name}.csv", index=False)
    frame.assign(label=["{" + ",".join(s) + "}" for s in SETS]).to_csv("sql.csv", index=False)
    expected = read("lists.jsonl")
    assert (expected[0], len(expected[1])) == (["a", "b", "c"], 13)
    assert all(read(path) == expected for path in Path().iterdir())

    flags = {"c": ["c" in s for s in SETS], "a": [float("a" in s) for s in SETS]}
    flags["b"] = [int("b" in s) for s in SETS]
    frame.drop(columns="label").assign(**flags).to_csv("flags.csv", index=False)
    assert read("flags.csv", "task.label=[a,b,c]") == expected


@given(strategies.lists(strategies.text("ab,;|'\" [é", min_size=1).map(str.strip).filter(bool)))
def test_a_list_keeps_whatever_its_labels_hold(labels):
    assert labels_in(as_cell(labels)) == sorted(set(labels))


@pytest.mark.parametrize("labels", [[f"label {n}" for n in range(20)], ["children's", "a' 'b"]])
def test_a_list_is_read_as_numpy_prints_it(labels):
    assert labels_in(str(np.array(labels, object))) == labels_in(json.dumps(labels)) == labels


@pytest.mark.parametrize(
    ("cell", "settings", "cause"),
    [
        ("4.27", "", "row 3: column 'label' has a fraction"),
        ("N/A", "", "row 3: column 'label' is missing"),
        ("Joy;joy", "", "differ only in case"),
        ("2", "task.label=[label,y]", "row 3: column 'label' must be 0 or 1"),
        ("1", "task.label=[label,y] task.target=class", "needs task.target=labels"),
    ],
)
def test_a_doubtful_cell_is_refused(cell, settings, cause):
    Path("rows.csv").write_text(f"x,y,label\n1,0,1\n2,1,{cell}\n3,0,0\n")
    with pytest.raises(BadInputError, match=cause):
        read("rows.csv", *settings.split())


def test_scores_from_two_tallies_are_those_of_scikit_learn():
    random, objective = np.random.default_rng(0), undrift.Labels([*"abcd"])
    labels = (random.random((60, 4)) < [0.5, 0.2, 0.1, 0.3]).astype(np.float32)
    outputs = (random.normal(size=(60, 4)) + labels - 0.7).astype(np.float32)
    first, second = (tally_of(objective, labels[r], outputs[r]) for r in np.s_[:25, 25:])
    scores = scores_of(objective, {name: first[name] + second[name] for name in first})
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(
            f1_score(labels, outputs > 0, average=average)
        )
    given = torch.tensor(outputs), torch.tensor(labels)
    plain = undrift.Objective.loss_and_slope(objective, given[0].clone(), given[1])
    assert torch.allclose(objective.loss_and_slope(*given)[1], plain[1], atol=1e-7)


@pytest.mark.parametrize("how", ["rounds=5 local.lr=0.5", "rounds=0 refit=ridge"])
def test_sites_with_different_labels_learn_them_all_and_export(cli, how):
    random = np.random.default_rng(0)
    Path("sites").mkdir()
    for site, lacking in (("north", 0), ("south", 2)):
        flags = random.random((100, 3)) < 0.5
        flags[:, lacking] = False
        frame = pandas.DataFrame(flags + random.normal(0, 0.05, flags.shape), columns=[*"xyz"])
        frame["label"] = [",".join(map(str, np.flatnonzero(row))) for row in flags]
        frame.to_csv(f"sites/{site}.csv", index=False)
    given = "task.sites=sites", "task.accept=all", "model=linear"
    run = undrift.run(*TABLE, *given, *how.split(), out="r")
    assert min(run.summary[f"test_{kind}_f1"] for kind in ("micro", "macro")) > 0.95

    new = pandas.DataFrame([[1, 0, 1], [0, 0, 0]], columns=[*"xyz"], dtype=np.float32)
    predicted = run.predict(new, probabilities=True)
    assert predicted["labels"].tolist() == ["0;2", ""]
    assert cli("export", "r", "r.onnx")[0] == 0
    session = onnxruntime.InferenceSession("r.onnx")
    found = session.run(None, {name: new[name].to_numpy() for name in new})[0]
    assert np.allclose(found, predicted.filter(like="probability_"), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["0", "1", "2"]
