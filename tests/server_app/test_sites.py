"""Sites that keep their own data, with a server that has none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metrics_of, run_on, write_digits
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, f1_score
from tokenizers import Tokenizer

from conf.compose import compose
from conf.errors import BadInputError, RunFailedError
from task.loading.data import load_data
from undrift.engines.local import LocalGrid

DIGITS = {0: (0, 1, 2, 9), 2: (2, 3, 4, 5), 5: (5, 6, 7, 8, 9)}


@pytest.fixture
def sites():
    return [
        {
            "partition-id": client,
            "state": str(Path(f"state-{client}").resolve()),
            "data": str(write_digits(f"{client}.csv", lambda _, digit, own=own: digit in own)),
            "device": "cpu",
        }
        for client, own in DIGITS.items()
    ]


def test_sites_agree_on_labels_and_their_scores_pool_exactly(sites):
    settings = "strategy=scaffold rounds=8 task.path=not-here device=cuda out=r"
    summary = run_on(settings, LocalGrid(sites))

    participants = json.loads(Path("r/partition.json").read_text())
    assert participants["signature"]["classes"] == list("0123456789")
    assert [tuple(np.flatnonzero(row)) for row in participants["label_counts"]] == list(
        DIGITS.values()
    )
    assert metrics_of("r")[-1]["evaluated"] == list(DIGITS)

    model = torch.nn.Linear(64, 10)
    model.load_state_dict(load_file("r/model.safetensors"))
    truth, predicted = [], []
    for site in sites:
        data = load_data(compose([f"task.path={site['data']}"]).data)
        truth += [int(data.signature.classes[label]) for label in data.test.labels]
        predicted += model(torch.tensor(data.test.take().inputs)).argmax(1).tolist()
        (copy,) = Path(site["state"]).glob("*/model/model.safetensors")
        assert copy.read_bytes() == Path("r/model.safetensors").read_bytes()
        assert [path.name for path in Path(site["state"]).glob("*/clients/*/*")] == [
            "round-8.safetensors"
        ]
    assert summary["test_accuracy"] == accuracy_score(truth, predicted) > 0.8
    assert summary["test_f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))
    assert not Path("r/clients").exists()


def drop_a_column(sites):
    np.savetxt("2.csv", np.loadtxt("2.csv", delimiter=",")[:, 1:], "%d", ",")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (drop_a_column, "client 2: .*2.csv, row 1: .*64 pixels"),
        (lambda sites: sites[1].update(data="gone.csv"), "client 2: .*gone.csv does not exist"),
        (lambda sites: sites[1].update({"partition-id": 5}), "client 5: two nodes have"),
        (lambda sites: sites[1].pop("data"), "client 2: its node config names no data"),
        (lambda sites: sites[1].pop("state"), "client 2: .*must also name a state folder"),
        (lambda sites: sites[1].pop("partition-id"), "needs partition-id"),
        (lambda sites: sites[1].update(device="cuda:99"), "client 2: device=cuda:99"),
    ],
)
def test_a_site_that_does_not_fit_is_named_before_training(sites, spoil, message):
    spoil(sites)
    with pytest.raises(BadInputError, match=message):
        run_on("out=r", LocalGrid(sites))
    assert not Path("r/config.yaml").exists()


def test_other_code_is_named_in_a_simulation(monkeypatch):
    monkeypatch.setattr("strategies.transport.versions.code_digest", lambda: "other")
    with pytest.raises(BadInputError, match=r"client \d: its code version \(other\) differs"):
        run_on("privacy.secure_aggregation=true")


def test_an_error_carries_no_cell_off_the_site(sites):
    Path("2.csv").write_text(",".join(["secret"] * 65))
    with pytest.raises(BadInputError, match="client 2") as caught:
        run_on("", LocalGrid(sites))
    assert "secret" not in caught.value.with_notes()


def test_a_missing_site_is_waited_for_and_named(sites):
    with pytest.raises(RunFailedError, match=r"only clients \[0, 2, 5\] of 4"):
        run_on("clients=4 faults.connect_timeout=0.1", LocalGrid(sites))


def test_a_deployed_run_resumes_only_there_and_only_on_the_same_data(sites, cli):
    whole = run_on("strategy=scaffold rounds=4", LocalGrid(sites))
    run_on("strategy=scaffold rounds=2 out=r", LocalGrid(sites))
    assert "resume it there" in cli("resume", "r")[1]
    assert (
        run_on("resume=r rounds=4", LocalGrid(sites))["weights_sha256"] == whole["weights_sha256"]
    )
    write_digits("5.csv")
    with pytest.raises(BadInputError, match="client 5: its data differ"):
        run_on("resume=r rounds=5", LocalGrid(sites))


def test_scores_that_miss_a_site_are_marked_and_stop_nothing_early(sites):
    grid = LocalGrid(sites)
    leaving = [lambda _, record: record["round"] == 1 and grid.contexts.popitem()]
    partial = run_on("rounds=4 local.lr=1e-30 early_stopping.patience=1 out=r", grid, leaving)
    assert (partial["rounds"], partial["evaluated"]) == (4, [0, 2])
    assert run_on("resume=r", LocalGrid(sites))["evaluated"] == list(DIGITS)


def test_a_stranger_that_connects_during_a_run_is_ignored(sites):
    grid = LocalGrid([*sites, sites[0] | {"partition-id": 9}])
    node, stranger = grid.contexts.popitem()
    run_on("rounds=3 out=r", grid, [lambda *_: grid.contexts.update({node: stranger})])
    assert metrics_of("r")[-1]["clients"] == list(DIGITS)


def test_text_sites_keep_the_tokenizer_with_the_model_and_must_share_it(news, tokenizer):
    sites = [
        {"partition-id": n, "state": f"state-{n}", "data": str(news), "tokenizer": str(tokenizer)}
        for n in range(3)
    ]
    run_on("task=ag_news model=bag rounds=1", LocalGrid(sites))
    (kept,) = Path("state-1").glob("*/model/tokenizer.json")
    assert Tokenizer.from_file(str(kept)).encode("the bank").ids == [1, 20]

    other = Path(shutil.copytree(tokenizer, "other"), "tokenizer.json")
    other.write_text(other.read_text().replace("bank", "river"))
    sites[0]["tokenizer"] = "other"
    with pytest.raises(BadInputError, match="client 0: its tokenizer differs from client 1's"):
        run_on("task=ag_news model=bag", LocalGrid(sites))
