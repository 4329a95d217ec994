"""Overrides, presets and the messages for bad input."""

from pathlib import Path

import pytest
import torch

from conf.compose import compose, compose_jobs
from conf.groups import choices
from conf.overrides import parse


def jobs(text):
    return [config for _, config in compose_jobs(parse(text.split(), multirun=True))]


def test_each_task_has_its_default_model():
    assert compose([]).model.name == "linear"
    assert compose(["experiment=ag_news"]).model.name == "gru"
    assert compose(["experiment=ag_news", "model=bag"]).model.name == "bag"
    assert compose(["+experiment=ag_news", "task=digits"]).model.name == "linear"


def test_choosing_a_group_drops_the_presets_settings_for_it():
    assert compose(["experiment=digits"]).partition.alpha == 0.1
    assert compose(["experiment=digits", "partition=dirichlet"]).partition.alpha == 0.5
    config = compose(["experiment=digits", "partition=iid"])
    assert (config.partition.model_dump(), config.fraction) == ({"name": "iid"}, 0.5)


def test_steps_and_epochs_replace_each_other():
    assert compose(["local.steps=3"]).local.epochs is None
    assert compose(["experiment=ag_news", "local.epochs=2"]).local.steps is None


def test_a_multirun_setting_applies_to_the_jobs_that_have_it():
    configs = jobs("strategy=fedavg,fedprox strategy.mu=0.1,1")
    assert [config.strategy.get("mu") for config in configs] == [None, 0.1, 1]


def test_hydras_sweeps_and_interpolation():
    configs = jobs("strategy=glob(*) seed=range(1,3) rounds=${seed}")
    assert {(c.strategy["name"], c.rounds) for c in configs} == {
        (name, rounds) for name in choices("strategy") for rounds in (1, 2)
    }


@pytest.mark.parametrize("name", ["007", "données (v2)", "a,b", "x=1"])
def test_a_path_is_taken_as_typed(name):
    assert compose([f"out={name}"]).out == str(Path.cwd() / name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("local.lrr=1", "unknown key local.lrr; did you mean local.lr?"),
        ("lr=1", "did you mean local.lr?"),
        ("++round=1", "did you mean rounds?"),
        ("stratgy=scaffold", "did you mean strategy?"),
        ("strategy=scafold", "did you mean scaffold?"),
        ("strategy.mu=1", "strategy.mu is a setting of strategy=fedacg, fednova, fedprox"),
        ("-m strategy=fedavg,scaffold strategy.mu=1", "strategy.mu is a setting of"),
        ("+strategy.nu=1", "unknown key strategy.nu"),
        ("strategy=fedprox strategy.mu=-1", "strategy.mu=-1 should be greater than or equal to 0"),
        ("strategy=scaffold strategy.option=3", "strategy.option=3 should be 1 or 2"),
        ("strategy._target_=os.system", "not a subclass"),
        ("partition.alpha=0", "partition.alpha=0 should be greater than 0"),
        ("fraction=1.5", "fraction=1.5 should be less than or equal to 1"),
        ("-m fraction=1,0", "fraction=0 should be greater than 0"),
        ("rounds=2.5", "rounds=2.5 should be a valid integer"),
        ("rounds=true", "should be a valid integer"),
        ("local.lr=nan", "should be a finite number"),
        ("local.lr=${nothing}", "cannot resolve"),
        ("clients=1000001", "should be less than or equal to 1000000"),
        ("local.epochs=2 local.steps=2", "either local.epochs or local.steps"),
        ("model=gru", "model=gru cannot read task=digits"),
        ("seed=1,2", "undrift run -m"),
        ("-m seed=range(99999999)", "at most 10,000 jobs"),
        ("scaffold", "KEY=VALUE"),
        ("task.path=nowhere", "nowhere does not exist"),
        ("task.path=.", "has no train.* file"),
        ("task=ag_news", "Put its train.csv and test.csv"),
        ("faults.min_replies=11", "only 10 clients train in a round"),
        ("early_stopping.patience=1 task.validation=0", "needs validation data"),
        ("task=mnist", "Put its train.parquet and test.parquet"),
        ("task=table", "task.path needs a value"),
        (
            "task=table task.path=nobody/nothing",
            "cannot load nobody/nothing from the Hugging Face hub",
        ),
        ("task=table task.path=missing/file.csv", "file.csv does not exist"),
        ("strategy=scaffold local.optimizer=adamw", "use local.optimizer=sgd"),
        ("local.optimizer=adamw local.momentum=0.9", "AdamW has its own"),
        ("partition=length", "needs text"),
        ("partition=natural", "needs partition.column"),
        ("partition=classes partition.per_client=1 clients=4", "between 3 and 10"),
        ("task=regression local.class_weights=balanced", "needs classes"),
        ("model._target_=os.system", "not a subclass of torch.nn.Module"),
        ("model._target_=torch.nn.Linear model.bias=false", "write +model.bias"),
        ("model._target_=torch.nn.Linear +model.out_features=3", "returns [2, 3], not [2, 10]"),
        ("model._target_=torch.nn.Linear +model.in_features=3", "fails on examples of shape [64]"),
        ("task._target_=builtins.list", "must return"),
        ("resume=.", "holds no run"),
        ("out=/dev/null/x", "cannot write to"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, message):
    status, printed = cli("run", *arguments.split())
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed
    assert not list(Path().glob("*/*"))


def test_an_unreachable_tokenizer_says_what_to_put_where(cli, news):
    status, printed = cli("run", "task=ag_news", f"task.path={news}", "task.tokenizer=no/such")
    assert status == 2
    assert "task.tokenizer=FOLDER" in printed


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("engine", ["local", "flower"])
def test_cuda_without_a_gpu(cli, engine):
    status, printed = cli("run", "device=cuda", f"engine={engine}")
    assert status == 2
    assert "sees no GPU" in printed
