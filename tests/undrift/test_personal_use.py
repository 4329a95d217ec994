"""Scoring clients' own predictors, new clients, `personalize` and `predict --client`."""

import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics_of, odd_and_even_sites, run_on, summary_of, write_digits

from conf.compose import compose
from conf.errors import RunFailedError
from task.loading.data import load_data
from task.loading.shares import Shares
from undrift.engines.local import LocalGrid

SKEWED = "model=mlp clients=6 partition.alpha=0.1 rounds=3 local.epochs=2"


def write_rows(path, examples):
    rows = np.column_stack([examples.take().inputs * 16, examples.labels])
    np.savetxt(path, rows, "%d", ",")
    return path


def accuracy(cli, examples, *arguments):
    status, printed = cli("predict", arguments[0], write_rows("new.csv", examples), *arguments[1:])
    assert status == 0, printed
    labels = [int(row["label"]) for row in csv.DictReader(printed.splitlines())]
    return np.mean(np.array(labels) == examples.labels)


def shares_of(settings):
    config = compose(settings.split())
    return Shares(load_data(config.data), config.partition, config.clients, config.seed)


@pytest.mark.parametrize(
    "strategy",
    ["fedavg", "scaffold personal.finetune=true", "fedprism", "fedhb_mixture", "ifca", "local"],
)
def test_predict_reproduces_each_score(cli, strategy):
    summary, shares = run_on(f"{SKEWED} strategy={strategy} out=r"), shares_of(SKEWED)
    own = [accuracy(cli, shares.of(n)[1]["test"], "r", "--client", n) for n in range(6)]
    assert own == list(summary["personal_by_client"].values())
    assert summary["personal_accuracy"] == pytest.approx(np.mean(own))
    assert summary["personal_worst_tenth"] == min(own)
    if strategy in ("ifca", "local"):
        assert (summary["has_global_model"], summary["test_accuracy"]) == (False, None)
        assert "no global model" in cli("predict", "r", "new.csv")[1]
        assert not Path("r/model.safetensors").exists()
    else:
        assert accuracy(cli, shares.data.test, "r") == summary["test_accuracy"]


def test_fine_tuning_changes_the_personal_score_alone():
    plain, tuned = (
        run_on(f"{SKEWED} personal.finetune={flag} out={flag}") for flag in ("false", "true")
    )
    assert plain["weights_sha256"] == tuned["weights_sha256"]
    assert tuned["personal_accuracy"] > plain["personal_accuracy"] + 0.05
    assert ["personal_accuracy" in line for line in metrics_of("true")] == [False, False, True]


def test_new_clients_never_train_and_are_scored_apart():
    summary = run_on(f"{SKEWED} strategy=scaffold personal.new_clients=2 out=r")
    trained = {str(client) for line in metrics_of("r") for client in line["clients"]}
    assert len(trained) == 4
    assert summary["personal_by_client"].keys() == trained
    assert summary["new_client_accuracy"] > 0.7


def test_a_client_with_no_test_rows_is_left_out_of_the_mean():
    summary = run_on("clients=300 fraction=0.01 rounds=1 out=r")
    scores = list(summary["personal_by_client"].values())
    assert 100 < len(scores) < 300
    assert summary["personal_accuracy"] == pytest.approx(np.mean(scores))


def test_early_stopping_can_follow_the_personal_score():
    settings = "strategy=local clients=2 personal.every=2 local.lr=1e-9 early_stopping.patience=2"
    summary = run_on(f"{settings} early_stopping.metric=val_personal_accuracy out=r")
    assert (summary["rounds"], len(summary["personal_by_client"])) == (6, 2)


def test_where_the_target_is_a_number_the_personal_score_is_an_error():
    summary = run_on("task=regression strategy=local rounds=2 out=r")
    assert summary["personal_worst_tenth"] == max(summary["personal_by_client"].values())
    assert summary["personal_rmse"] > 0


@pytest.mark.parametrize(
    "strategy", ["fedavg", "fedprism", "fedhb_niw", "fedclust", "fedamp", "fedbe"]
)
def test_personalize_gives_a_new_user_a_predictor(cli, strategy):
    run_on(f"{SKEWED} strategy={strategy} out=r")
    write_digits("mine.csv", lambda row, digit: digit in (3, 8) and row % 2 == 1)
    status, printed = cli("personalize", "r", "mine.csv")
    assert (status, "held-out examples" in printed) == (0, True)
    test = shares_of(SKEWED).data.test
    test = test.select(np.flatnonzero(np.isin(test.labels, (3, 8))))
    assert accuracy(cli, test, "r/personal/mine") > (
        0.3 if strategy in ("fedclust", "fedamp") else 0.85
    )
    assert "already holds" in cli("personalize", "r", "mine.csv")[1]


def test_personalize_reads_a_table_by_the_runs_columns_and_labels(cli):
    rows = [f"{n % 7},{'ab'[n % 2]},s{n % 3},{['no', 'yes'][n % 2]}" for n in range(90)]
    Path("all.csv").write_text("\n".join(["x,kind,site,y", *rows]))
    run_on(
        "task=table task.path=all.csv task.label=y task.accept=kind partition=natural "
        "partition.column=site clients=3 out=r"
    )
    Path("mine.csv").write_text("y,kind,note,x\n" + "no,b,hello,1\n" * 20)
    assert cli("personalize", "r", "mine.csv", "out=mine", "personal.epochs=30")[0] == 0
    assert cli("predict", "mine", "mine.csv")[1].count("no,") == 20
    Path("odd.csv").write_text("y,kind,x\nmaybe,a,1\n")
    assert cli("personalize", "r", "odd.csv") == (
        2,
        "error: odd.csv has the label 'maybe', which the run does not know; its labels are no, yes\n",
    )


def test_personalize_tokenises_as_the_run_did(cli, news, tokenizer):
    settings = (
        f"task=ag_news model=bag task.path={news} task.tokenizer={tokenizer} task.max_tokens=6"
    )
    run_on(f"{settings} clients=2 rounds=1 out=r")
    assert cli("personalize", "r", news / "test.csv")[0] == 0
    assert cli("predict", "r/personal/test", news / "test.csv")[1].count("\n") == 101


def test_sites_keep_their_predictors_and_predict_with_them(cli):
    sites = odd_and_even_sites()
    summary = run_on(
        "strategy=fedprism strategy.clusters=2 model=mlp rounds=2 out=r", LocalGrid(sites)
    )
    assert not Path("r/clients").exists()
    for n in range(2):
        test = load_data(compose([f"task.path={n}.csv"]).data).test
        test = test.__class__(test.take().inputs, 2 * test.labels + n)
        [folder] = Path(f"s{n}").glob("*/model")
        assert accuracy(cli, test, folder) == summary["personal_by_client"][str(n)]
    assert "stays at its site" in cli("predict", "r", "new.csv", "--client", 0)[1]


@pytest.mark.parametrize(
    "strategy",
    [
        "fedhb_mixture strategy.clusters=2",
        "fedhb_niw strategy.draws=1",
        "fedhb_niw strategy.draws=2",
    ],
)
def test_a_site_is_left_the_runs_own_global_model(strategy):
    run_on(
        f"strategy={strategy} seed=1 rounds=2 personal.epochs=1 out=r",
        LocalGrid(odd_and_even_sites()),
    )
    copies = [path.read_bytes() for path in Path().glob("s?/*/model/model.safetensors")]
    assert copies == [Path("r/model.safetensors").read_bytes()] * 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("strategy=fedprism strategy.clusters=5 clients=3", "only 3 clients"),
        ("strategy=fedbe task.validation=0", "unlabelled examples"),
        ("strategy=fedbe strategy.server_data=missing.csv", "cannot read"),
        ("strategy=fedbabu", "model=mlp"),
        ("strategy=fedprism task=regression", "routing=false"),
        ("strategy=local personal.finetune=true", "rule of its own"),
        (
            "strategy=local early_stopping.patience=2 early_stopping.metric=val_loss",
            "no global model",
        ),
        ("personal.new_clients=10", "leaves none"),
    ],
)
def test_bad_settings_get_one_message(cli, settings, reason):
    status, printed = cli("run", *settings.split())
    assert (status, printed.count("\n"), reason in printed) == (2, 1, True)


def test_an_unknown_client_is_refused(cli):
    run_on("rounds=0 clients=2 strategy=local out=r")
    status, printed = cli("predict", "r", write_digits("new.csv"), "--client", 2)
    assert (status, "its clients are 0, 1" in printed) == (2, True)
    assert summary_of("r")["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedprism", "fedamp"])
def test_memory_holds_a_cohorts_state_and_not_everyones(strategy):
    def peak(clients):
        settings = f"clients={clients} fraction={5 / clients} rounds={clients // 5} local.steps=1"
        tracemalloc.start()
        run_on(
            f"strategy={strategy} model=mlp model.hidden=2000 partition=iid eval_every=99 personal.epochs=1 {settings} out=r{clients}"
        )
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    model, _ = 4 * 150_000, peak(5)  # the first run also imports
    # Thirty more clients cost the server their last layers, which are an eighth of a model each.
    assert peak(40) - peak(10) < 15 * model


def test_a_lost_state_restarts_that_client_alone_and_no_round_is_played_twice():
    settings = "strategy=fedper model=mlp clients=6 fraction=0.5"
    whole = run_on(f"{settings} rounds=5 out=whole")
    run_on(f"{settings} rounds=4 out=r")
    *earlier, last = (set(line["clients"]) for line in metrics_of("whole"))
    idle = min(set().union(*earlier) - last)
    shutil.rmtree(f"r/clients/{idle}")
    with pytest.raises(RunFailedError, match="lost_state=reset"):
        run_on("resume=r rounds=5")
    scores = run_on("resume=r faults.lost_state=reset")["personal_by_client"]
    assert metrics_of("r")[-1]["state_reset"]
    assert scores | {str(idle): 0} == whole["personal_by_client"] | {str(idle): 0}


def test_a_missing_or_diverged_predictor_is_an_error(cli):
    run_on("personal.finetune=true rounds=0 clients=2 out=r")
    shutil.rmtree("r/clients/1")
    assert "is missing" in cli("predict", "r", write_digits("new.csv"), "--client", 1)[1]
    Path("r/checkpoint.safetensors").unlink()
    assert "checkpoint.safetensors is missing" in cli("predict", "r", "new.csv", "--client", 0)[1]
    with pytest.raises(RunFailedError, match=r"lower personal\.lr"):
        run_on("model=mlp personal.finetune=true personal.lr=1e30 rounds=0 clients=2")


def test_fine_tuning_does_not_inherit_the_schedules_last_rate():
    settings = "clients=2 rounds=2 local.schedule=cosine personal.finetune=true"
    assert (
        run_on(settings)["personal_by_client"]
        == run_on(f"{settings} personal.lr=0.1")["personal_by_client"]
    )
