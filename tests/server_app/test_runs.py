"""Whole runs on the local engine, and the folders that they leave."""

import json
import statistics
from pathlib import Path

import pytest
import torch
import yaml
from flwr.app import MessageType
from helpers import metrics_of, run_on, summary_of
from safetensors.torch import load_file

from conf.compose import compose
from conf.errors import RunFailedError
from task.loading.data import load_data
from undrift.engines.local import LocalGrid, simulated_nodes
from undrift.engines.pool import Pool


def test_the_run_folder_describes_the_run(cli):
    assert cli("run", "strategy=scaffold", "rounds=3", "fraction=0.5", "out=r")[0] == 0
    summary, metrics = summary_of("r"), metrics_of("r")
    config = yaml.safe_load(Path("r/config.yaml").read_text())
    counts = json.loads(Path("r/partition.json").read_text())["label_counts"]
    data = load_data(compose([]).data)

    assert (config["format_version"], config["clients"]) == (3, 10)
    assert config["data_fingerprint"] == data.fingerprint
    assert config["versions"]["flwr"].startswith("1.42")
    assert (len(counts), sum(map(sum, counts))) == (10, len(data.train))
    assert [(line["round"], len(line["clients"])) for line in metrics] == [(1, 5), (2, 5), (3, 5)]
    assert (summary["status"], summary["rounds"]) == ("completed", 3)
    assert summary["examples"] == sum(sum(counts[c]) for line in metrics for c in line["clients"])
    assert summary["bytes_up"] == sum(line["bytes_up"] for line in metrics)
    assert 2 * 650 * 4 < summary["bytes_up"] / 15 < 2 * 650 * 4 + 600

    model = torch.nn.Linear(64, 10)
    model.load_state_dict(load_file("r/model.safetensors"))
    predicted = model(torch.tensor(data.test.take().inputs)).argmax(1).numpy()
    accuracy = (predicted == data.test.labels).mean()
    assert summary["test_accuracy"] == metrics[-1]["test_accuracy"] == accuracy


def test_a_folder_that_holds_a_run_is_never_overwritten(cli):
    cli("run", "rounds=1", "out=r")
    before = {path: path.read_bytes() for path in Path("r").iterdir()}
    status, printed = cli("run", "rounds=2", "out=r")
    assert status == 2
    assert "already holds a run" in printed
    assert {path: path.read_bytes() for path in Path("r").iterdir()} == before


def test_the_seed_alone_fixes_split_weights_and_cohorts():
    starts = [run_on(f"rounds=0 {s}") for s in ("out=z", "strategy=scaffold", "seed=1")]
    assert starts[0]["weights_sha256"] == starts[1]["weights_sha256"] != starts[2]["weights_sha256"]
    assert (metrics_of("z"), Path("z/model.safetensors").exists()) == ([], True)
    assert 0 < starts[0]["test_accuracy"] < 0.3
    for name in ("fedavg", "scaffold"):
        run_on(f"strategy={name} rounds=3 fraction=0.3 out={name}")
    cohorts = [[line["clients"] for line in metrics_of(name)] for name in ("fedavg", "scaffold")]
    assert cohorts[0] == cohorts[1]


@pytest.mark.slow
def test_scaffold_leads_fedavg_on_skewed_digits():
    def accuracy(strategy):
        runs = [run_on(f"experiment=digits strategy={strategy} seed={seed}") for seed in (0, 1)]
        return statistics.fmean(run["test_accuracy"] for run in runs)

    assert accuracy("scaffold") > accuracy("fedavg") + 0.02


@pytest.mark.parametrize("model", ["gru", "bag"])
def test_text_trains_offline_from_configuration_alone(news, tokenizer, model):
    summary = run_on(
        f"experiment=ag_news task.path={news} task.tokenizer={tokenizer} strategy=scaffold "
        f"model={model} model.embedding=16 model.embedding_scale=10 partition=iid clients=2 "
        "rounds=6 workers=1 out=r"
    )
    assert summary["test_accuracy"] > 0.9
    assert ["test_accuracy" in line for line in metrics_of("r")] == [False] * 5 + [True]
    assert Path("r/tokenizer.json").exists()


@pytest.mark.parametrize(
    "settings",
    ["model=mlp local.lr=1e6", "local.lr=1e12", "strategy=fedprox strategy.mu=1e9 max_loss=null"],
)
def test_a_diverging_run_stops_and_names_the_round(cli, settings):
    status, printed = cli("run", *settings.split(), "out=r")
    summary = summary_of("r")
    assert (status, summary["status"]) == (1, "failed")
    assert f"diverged in round {summary['rounds'] + 1}" in printed


def test_weights_that_explode_under_a_small_loss_stop_the_run():
    settings = "strategy._target_=own_strategies.KillsItsUnits model=mlp rounds=2"
    with pytest.raises(RunFailedError, match=r"diverged in round 1: a weight has grown to 1e\+09"):
        run_on(settings)
    assert run_on(f"{settings} max_loss=null")["test_loss"] < 3


def test_empty_clients_are_skipped_and_reported(cli):
    status, printed = cli("run", "clients=40", "partition.alpha=0.001", "rounds=1", "out=r")
    counts = json.loads(Path("r/partition.json").read_text())["label_counts"]
    filled = [client for client, row in enumerate(counts) if sum(row)]
    assert (status, len(counts), metrics_of("r")[0]["clients"]) == (0, 40, filled)
    assert f"Skipping {40 - len(filled)} of 40 clients" in printed


def test_a_simulation_asks_one_node_for_all_and_gives_the_weights_of_asking_each(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)

    class Counting(LocalGrid):
        queries = 0

        def send_and_receive(self, messages, *, timeout=None):
            self.queries += sum(m.metadata.message_type == MessageType.QUERY for m in messages)
            return super().send_and_receive(messages)

    # Flower's node ids are random, so their order is not that of the partition ids.
    few, each = (Counting(simulated_nodes(12)[::-1]) for _ in range(2))
    few.is_simulation, each.is_simulation = True, False
    settings = "strategy=scaffold clients=12 fraction=0.5 rounds=3"
    first, second = run_on(f"{settings} out=few", few), run_on(f"{settings} out=each", each)
    assert (few.queries, each.queries > 24) == (2, True)
    assert first | {"seconds": 0} == second | {"seconds": 0}
    stored = [
        {path.relative_to(out): path.read_bytes() for path in Path(out).glob("clients/*/*")}
        for out in ("few", "each")
    ]
    assert stored[0] == stored[1] != {}


def test_a_failing_observer_costs_no_training():
    assert run_on("rounds=2", observers=[lambda *_: 1 / 0])["status"] == "completed"


def test_a_multirun_compares_its_jobs_and_outlives_a_failed_one(cli):
    status, printed = cli("run", "local.lr=1e12,0.1", "-m", "seed=0,1", "rounds=2", "out=m")
    scores = [summary_of(folder)["test_accuracy"] for folder in sorted(Path("m").glob("[23]-*"))]
    assert status == 1
    assert "0/2" in printed
    assert f"{100 * statistics.fmean(scores):.1f} ± {100 * statistics.stdev(scores):.1f}" in printed
    assert Path("m/curves.png").read_bytes().startswith(b"\x89PNG")
    alone = run_on("seed=1 rounds=2")["weights_sha256"]
    assert summary_of("m/3-local.lr=0.1-seed=1")["weights_sha256"] == alone
    assert cli("run", "-m", "seed=0,1", "out=m")[0] == 2


def test_the_same_command_can_run_twice(cli):
    assert [cli("run", "rounds=0")[0] for _ in range(2)] == [0, 0]
    assert len(list(Path("runs").iterdir())) == 2


def test_a_pool_starts_on_unknown_and_slow_clients_but_batches_in_order():
    jobs = [(node, "train") for node in range(4)]
    plain, batched = Pool(2, is_batched=False), Pool(2, is_batched=True)
    plain._seconds = batched._seconds = {jobs[0]: 1.0, jobs[1]: 3.0, jobs[3]: 2.0}
    assert plain._chunks(jobs) == [[2], [1], [3], [0]]
    assert batched._chunks(jobs) == [[0, 1], [2, 3]]
