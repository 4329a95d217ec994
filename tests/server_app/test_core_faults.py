"""Strategies, models and settings as people write them, and folders that have been damaged."""

import random
import shutil
from pathlib import Path

import numpy as np
import own_code
import own_strategies
import pytest
import torch
from helpers import UNEQUAL, Toy, data_for, metrics_of, run_on, two_layers, write_digits
from safetensors.torch import load_file
from test_released import STORED
from test_trainer import TURN
from torch import nn

import undrift
from conf.compose import compose
from conf.groups import shipped
from strategies.fedamp import FedAmp
from task.mapped import cache_folder
from task.training.sgd import Correction
from task.training.trainer import Trainer
from undrift.engines import running

SHAPED = "task._target_=own_code.two_classes model._target_=own_code.Shaped clients=2 partition=iid rounds=3 local.lr=0.5"


def test_a_careless_strategy_loses_no_error_feedback_and_clobbers_no_figure():
    settings = "codec=topk clients=3 rounds=3"
    careless = run_on(f"{settings} strategy._target_=own_strategies.Careless out=r")
    plain = run_on(f"{settings} out=plain")
    assert careless["weights_sha256"] == plain["weights_sha256"]
    line, expected = metrics_of("r")[-1], metrics_of("plain")[-1]
    assert {key: line[key] for key in line.keys() - expected.keys()} == {
        "theirs": 123,
        "list": [0, 1],
        "strategy_round": -1,
        "strategy_test_accuracy": 2,
        "undefined": None,
    }
    assert (line["round"], line["train_loss"]) == (3, expected["train_loss"])


def awkward_trainer(*settings):
    config = compose(["model._target_=own_code.Awkward", "local.steps=3", *settings])
    return Trainer.for_run(config.training, data_for().signature, "cpu")


def test_steps_of_ones_own_use_adamw_when_it_is_set():
    trainer = awkward_trainer("local.optimizer=adamw", "local.lr=0.01", "local.weight_decay=0.1")
    plain, own = (
        trainer.train(trainer.initial, data_for().train, TURN, Correction(step=step)).update
        for step in (None, lambda step: step.descend(step.gradient()))
    )
    np.testing.assert_allclose(own, plain, atol=1e-6)


def test_a_second_gradient_on_a_batch_sees_the_same_dropout_and_moves_no_buffer():
    def twice(step):
        first = step.gradient()
        step.gradient(step.weights + 1)
        assert torch.equal(step.gradient(), first)
        step.descend(first)

    trainer = awkward_trainer()
    once, thrice = (
        trainer.train(trainer.initial, data_for().train, TURN, Correction(step=step)).weights
        for step in (lambda step: step.descend(step.gradient()), twice)
    )
    assert once.sha256() == thrice.sha256()


@pytest.mark.parametrize("part", ["privacy.secure_aggregation=true", "aggregator=median"])
def test_a_false_promise_of_linearity_is_refused(part):
    with pytest.raises(undrift.BadInputError, match="it says is_linear"):
        run_on(f"strategy._target_=own_strategies.FedExp clients=3 {part}")


def test_conformance_tests_that_promise():
    with pytest.raises(AssertionError, match="with is_linear"):
        undrift.check_conformance(own_strategies.FedExp)


@pytest.mark.parametrize(
    ("settings", "twin"),
    [
        ("strategy=fednova", ""),
        ("strategy=fednova strategy.mu=1", "strategy=fedprox strategy.mu=1"),
        ("strategy=fedprism strategy.gamma=0.5 partition=iid", "partition=iid"),
    ],
)
def test_drift_is_that_of_the_clients_moves(settings, twin):
    run_on(f"clients=4 rounds=1 {settings} out=a"), run_on(f"clients=4 rounds=1 {twin} out=b")
    assert metrics_of("a")[0]["drift_spread"] == pytest.approx(
        metrics_of("b")[0]["drift_spread"], rel=1e-3
    )


def test_fedamp_mixes_once_for_each_client_of_a_round(monkeypatch):
    toy, mixed, mix = Toy("strategy=fedamp", UNEQUAL, two_layers()), [], FedAmp._mix
    monkeypatch.setattr(
        FedAmp, "_mix", lambda self, client: mixed.append(client) or mix(self, client)
    )
    toy.run(2)
    assert mixed == [*range(5)] * 2


@pytest.mark.parametrize("name", ["fedprism", "ifca", "fedclust"])
def test_four_sites_get_two_clusters(cli, name):
    status, printed = cli("run", f"strategy={name}", "clients=4", "rounds=2", "out=r")
    assert (status, "strategy.clusters is 2" in printed) == (0, True)
    assert load_file("r/checkpoint.safetensors")["state.models"].shape == (2, 650)


@pytest.mark.parametrize("asked", ["ieee", "tf32", "bf16"])
def test_the_callers_float32_precision_neither_stops_a_run_nor_rounds_it(
    asked, monkeypatch, request
):
    kernels, during = [torch.backends.cudnn.conv, torch.backends.mkldnn.matmul], []
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    for each in kernels:  # which then follow the flag above them
        each.fp32_precision = "none"
    torch.backends.fp32_precision = asked
    before = [each.fp32_precision for each in kernels]
    monkeypatch.setattr(
        running, "log_round", lambda *_: during.extend(k.fp32_precision for k in kernels)
    )
    undrift.run(clients=2, rounds=1)
    assert during == ["ieee", "ieee"]
    assert [each.fp32_precision for each in kernels] == before


def test_the_api_leaves_its_callers_generators_and_threads_alone():
    def draws():
        return torch.rand(()).item(), np.random.random(), random.random(), torch.get_num_threads()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1), torch.set_num_threads(3)

    seed()
    expected = draws()
    seed()
    undrift.run("privacy.secure_aggregation=true", clients=3, rounds=1).model()
    assert draws() == expected
    torch.set_num_threads(1)


def test_a_run_calls_a_users_loader_once():
    own_code.CALLS.clear()
    undrift.run("task._target_=own_code.counted", rounds=1)
    assert own_code.CALLS == [1]


@pytest.mark.parametrize(
    "style", ["lazy", "complex", "tuple", "mapping", "one_logit", "flat_logit"]
)
def test_models_as_people_write_them_train_resume_and_predict(cli, style):
    settings = f"{SHAPED} +model.style={style} strategy=scaffold"
    whole = run_on(f"{settings} rounds=6")
    run_on(f"{settings} out=r")
    assert run_on("resume=r rounds=6")["weights_sha256"] == whole["weights_sha256"]
    np.save("new.npy", [[1.0, 1, 1], [-1, -1, -1]])
    cli("predict", "r", "new.npy")
    assert [line.split(",")[0] for line in cli.out.split()] == [
        "label",
        "True",
        "False",
    ]


def test_complex_weights_take_pytorchs_own_steps_and_one_logit_its_binary_cross_entropy():
    rows = data_for("task._target_=own_code.two_classes").train.take()
    inputs, labels = torch.tensor(rows.inputs), torch.tensor(rows.labels)
    losses = {
        "complex": lambda out: nn.functional.cross_entropy(out, labels),
        "one_logit": lambda out: nn.functional.binary_cross_entropy_with_logits(
            out[:, 0], labels.float()
        ),
    }
    for style, loss in losses.items():
        settings = [*SHAPED.split(), f"+model.style={style}", "clients=1", "local.batch_size=200"]
        model, trained = (undrift.run(*settings, rounds=rounds).model() for rounds in (0, 1))
        loss(model(inputs)).backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
        torch.testing.assert_close(trained.state_dict(), model.state_dict())


@pytest.mark.parametrize("value", ["-inf", "nan", "1e30"])
def test_a_constant_buffer_neither_travels_nor_blocks_privacy(value):
    plain, settings = run_on(SHAPED), f"{SHAPED} +model.constant='{value}'"
    summary = run_on(f"{settings} out=r")
    assert summary | {"seconds": 0} == plain | {"seconds": 0}
    np.testing.assert_equal(load_file("r/model.safetensors")["constant"].numpy(), np.float32(value))
    assert run_on(f"{settings} privacy.noise=1 privacy.min_signal=0")["epsilon"]


def test_a_buffer_that_only_looked_constant_is_named_and_can_be_declared(cli):
    settings = [*SHAPED.split(), "model._target_=own_code.Late"]
    assert "changing_buffers = ['negatives']" in cli("run", *settings)[1]
    assert undrift.run(*settings, "+model.declared=true").model().negatives > 0


@pytest.mark.parametrize(
    ("settings", "head"),
    [("", "last"), ("+model.style=tuple", "last"), ("model.head=first", "first")],
)
def test_the_head_is_the_layer_that_makes_the_output_or_the_one_named(settings, head):
    start, end = (
        undrift.run(*f"{SHAPED} strategy=fedbabu {settings}".split(), rounds=n).model()
        for n in (0, 1)
    )
    still = [
        n
        for n in ("first", "last")
        if torch.equal(getattr(start, n).weight, getattr(end, n).weight)
    ]
    assert still == [head]


def test_a_head_that_is_no_layer_is_refused(cli):
    assert cli("run", "model=mlp", "model.head=1") == (
        2,
        "error: model.head=1 is not a module with trainable weights; the model has 0, 2\n",
    )


@pytest.mark.parametrize(
    "settings",
    [
        "early_stopping.metric=val_f1",
        "local.schedule_floor=0.5",
        "local.schedule_rounds=3",
        "local.own_buffers=true",
        "personal.epochs=2",
        "personal.lr=0.5 strategy=ifca",
        "faults.straggler_work=0.1",
        "faults.timeout=5",
        "privacy.delta=0.001",
        "privacy.secure_range=2",
        "wandb.project=mine",
        "strategy.mu_step=1 strategy=fedprox",
        "strategy.ramp_rounds=5 strategy=fedprox",
        "strategy.mu=1 strategy=fedprox strategy.schedule=adaptive",
        "local.lr=0.5 strategy=newton task=regression",
        "strategy.temperature=2 strategy=fedprism strategy.routing=false",
        "aggregator.neighbours=2 aggregator=crf aggregator.coupling=0",
    ],
)
def test_a_setting_with_no_effect_is_named_and_the_run_goes_on(cli, settings):
    status, printed = cli("run", "rounds=0", "clients=2", *settings.split())
    assert (status, printed.count("has no effect")) == (0, 1)
    assert f"{settings.partition('=')[0]} has no effect" in printed


@pytest.mark.parametrize(("clients", "is_warned"), [(4, True), (5, False)])
def test_a_trimmed_mean_that_trims_nothing_says_so(cli, clients, is_warned):
    status, printed = cli("run", "rounds=0", "aggregator=trimmed_mean", f"clients={clients}")
    assert (status, "trims nothing" in printed) == (0, is_warned)


def test_defaults_and_settings_in_use_get_no_warning(cli):
    used = "local.schedule=cosine local.schedule_floor=0.5 personal.finetune=true personal.epochs=1"
    needs = {"fedsub": "local.steps=1", "newton": "task=regression model=linear"}
    for settings in (
        used,
        *(f"strategy={name} {needs.get(name, '')}" for name in shipped("strategy")),
    ):
        assert (
            "no effect"
            not in cli("run", "model=mlp", "clients=2", "rounds=0", *settings.split())[1]
        )


@pytest.mark.parametrize(
    ("settings", "words"),
    [("strategy=fedper", "each client trains alone"), ("strategy=fedpa", "FedPA is FedAvg")],
)
def test_a_strategy_that_reduces_to_another_says_so(cli, settings, words):
    status, printed = cli("run", settings, "rounds=1", "clients=2")
    assert (status, words in printed) == (0, True)


def zero_some(path):
    content = bytearray(Path(path).read_bytes())
    content[-300:-200] = bytes(100)
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "command", "status"),
    [
        ("checkpoint.safetensors", "resume r rounds=3", 2),
        ("metrics.jsonl", "resume r rounds=3", 2),
        ("clients/0/round-2.safetensors", "resume r rounds=3", 1),
        ("clients/0/predictor.safetensors", "predict r new.csv --client 0", 2),
        ("model.safetensors", "predict r new.csv", 2),
    ],
)
def test_zeroed_bytes_are_found_in_any_stored_file(cli, name, command, status):
    run_on("strategy=scaffold personal.finetune=true clients=2 rounds=2 out=r")
    write_digits("new.csv"), zero_some(f"r/{name}")
    result, printed = cli(*command.split())
    assert (result, "damaged" in printed, name in printed) == (status, True, True)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_cut_log_is_refused_until_it_is_moved_away(cli, is_released):
    if is_released:
        shutil.copytree(STORED / "scaffold", "r")
    else:
        run_on("clients=2 rounds=2 out=r")
    log = Path("r/metrics.jsonl")
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    status, printed = cli("resume", "r", "rounds=4")
    assert (status, "metrics.jsonl is damaged" in printed) == (2, True)
    log.unlink()
    assert "will begin at round 3" in cli("resume", "r", "rounds=3")[1]
    assert cli("resume", "r", "rounds=4")[0] == 0
    assert [line["round"] for line in metrics_of("r")] == [3, 4]


def test_a_damaged_cache_is_read_again(monkeypatch):
    monkeypatch.setenv("UNDRIFT_CACHE", "cache")
    expected = np.array(data_for().train.inputs)
    zero_some(next(cache_folder().glob("*/train.inputs.npy")))
    assert np.array_equal(data_for().train.inputs, expected)


def test_class_weights_that_an_own_loss_ignores_get_a_warning(cli):
    Path("own_losses.py").write_text(
        "import torch, undrift\n"
        "class Plain(undrift.Classes):\n"
        "    def loss(self, outputs, labels):\n"
        "        return torch.nn.functional.cross_entropy(outputs, labels)\n"
        "class Doubled(undrift.Classes):\n"
        "    def loss(self, outputs, labels):\n"
        "        return 2 * super().loss(outputs, labels)\n"
    )
    Path("t.csv").write_text("x,label\n" + "1,a\n2,b\n3,b\n" * 9)
    settings = ["task=table", "task.path=t.csv", "rounds=0", "local.class_weights=balanced"]
    printed = [
        cli("run", *settings, f"task.target=own_losses.{n}")[1] for n in ("Plain", "Doubled")
    ]
    assert ["local.class_weights has no effect" in text for text in printed] == [True, False]
