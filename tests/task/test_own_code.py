"""Users' own models and loaders, transformers, buffers and the regression problem."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import data_for, each_strategy, metrics_of, run_on
from safetensors.torch import load_file

from strategies.transport.state_store import StateStore


def test_a_users_loader_and_model_train_and_predict(cli):
    summary = run_on(
        "task._target_=own_code.iris +task.repeat=2 model._target_=own_code.Awkward "
        "+model.width=12 partition=iid clients=2 rounds=10 out=r"
    )
    assert summary["test_accuracy"] > 0.8
    np.save("new.npy", [[5.0, 3.5, 1.4, 0.2], [7.5, 3.0, 6.5, 2.3]])
    lines = cli("predict", "r", "new.npy")[1].splitlines()
    assert [line.split(",")[0] for line in lines] == ["label", "setosa", "virginica"]
    assert "model.depth cannot change" in cli("resume", "r", "+model.depth=2")[1]
    np.save("pickled.npy", np.array([{}]))
    assert cli("predict", "r", "pickled.npy")[0] == 2


TWO_SITES = (
    "task._target_=own_code.two_sites task.validation=0 model._target_=own_code.Awkward "
    "partition=natural clients=2 local.batch_size=20"
)


def test_running_statistics_are_averaged_unless_clients_keep_their_own():
    means = data_for(*TWO_SITES.split()).train.take().inputs.reshape(2, 20, 2).mean(1)
    run_on(f"{TWO_SITES} rounds=2 out=shared")
    averaged = load_file("shared/model.safetensors")["0.running_mean"]
    np.testing.assert_allclose(averaged, 0.75 * means.mean(0), rtol=1e-5)
    assert not Path("shared/clients").exists()

    run_on(f"{TWO_SITES} rounds=2 local.own_buffers=true out=own")
    for client in range(2):
        kept = StateStore(Path(f"own/clients/{client}")).load(2)["undrift.kept.buffers"]
        np.testing.assert_allclose(kept[:2], 0.75 * means[client], rtol=1e-5)


@pytest.mark.parametrize("strategy", each_strategy(without=["newton"]))
def test_every_strategy_trains_a_batchnorm_resnet(pictures, strategy):
    small = dict.fromkeys(("fedprism", "fedclust", "ifca"), "strategy.clusters=2")
    small["fedbuff"] = "strategy.buffer=2"
    run_on(
        f"task=image task.path={pictures} task.size=16 model=resnet20 strategy={strategy} "
        f"clients=2 local.steps=2 local.batch_size=4 rounds=2 personal.epochs=1 out=r {small.get(strategy, '')}"
    )
    if not Path("r/model.safetensors").exists():
        assert load_file("r/clients/0/predictor.safetensors")["0.counters"].dtype == torch.int64
        return
    counters = [t for name, t in load_file("r/model.safetensors").items() if "num_batches" in name]
    batches = 0 if strategy == "fedbn" else 4  # whose clients keep theirs
    assert {(t.dtype, t.shape, t.item()) for t in counters} == {(torch.int64, (), batches)}


def test_a_last_batch_of_one_example_does_not_break_batchnorm():
    assert run_on(f"{TWO_SITES} local.batch_size=19 rounds=1")["examples"] == 40


@pytest.fixture
def pretrained(tokenizer):
    import transformers

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=25, dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.3
    )
    shutil.copytree(tokenizer, "tiny")
    transformers.DistilBertModel(config).save_pretrained("tiny")
    return load_file("tiny/model.safetensors")


@pytest.mark.parametrize(("train", "floats"), [("all", 11_188), ("head", 340), ("lora", 340 + 448)])
def test_a_transformer_sends_only_what_it_trains_and_predicts_offline(
    cli, news, pretrained, train, floats
):
    summary = run_on(
        f"task=ag_news task.path={news} model=transformer model.pretrained=tiny "
        f"model.train={train} model.lora_rank=2 local.optimizer=adamw local.lr=0.01 "
        "partition=iid clients=2 rounds=3 out=r"
    )
    assert 4 * floats < metrics_of("r")[0]["bytes_up"] / 2 < 4 * floats + 400
    assert metrics_of("r")[-1]["train_loss"] < metrics_of("r")[0]["train_loss"]
    name = "embeddings.word_embeddings.weight"
    trained = load_file("r/model.safetensors")[f"network.distilbert.{name}"]
    assert torch.equal(trained, pretrained[name]) == (train != "all")

    shutil.rmtree("tiny")
    predicted = [
        line.split(",")[0] for line in cli("predict", "r", news / "test.csv")[1].split()[1:]
    ]
    truth = ["World", "Sports", "Business", "Sci/Tech"] * 25
    assert np.mean(np.equal(predicted, truth)) == summary["test_accuracy"]


def test_on_the_regression_problem_scaffold_reaches_the_optimum_and_fedavg_does_not():
    settings = (
        "task=regression task.sites=4 task.heterogeneity=0.5 clients=4 local.lr=0.04 rounds=100"
    )
    assert run_on(f"{settings} strategy=scaffold")["distance"] < 1e-4
    assert run_on(f"{settings} strategy=fedavg")["distance"] > 1e-2
