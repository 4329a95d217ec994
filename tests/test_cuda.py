"""Run with `make test-gpu`. They skip without a GPU."""

import copy
import warnings

import numpy as np
import pytest
import torch
from helpers import network_for, run_on, summary_of
from test_trainer import SCORING, TURN, text_setup, texts
from tiny_models import tiny

from conf.compose import compose
from conf.groups import choices
from task.data.loading import load_data
from task.training.sgd import Correction
from task.training.trainer import Trainer
from undrift.engines.flower_tools import free_port

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["bag", "gru"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_training_matches_the_cpu(name, precision, error, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    local, model = text_setup(name, "local.momentum=0.5 local.clip=1 local.accumulate=2")
    cpu, gpu = (
        Trainer(copy.deepcopy(model), local, SCORING),
        Trainer(model, local, SCORING, "cuda", precision),
    )
    start = cpu.layout.read()
    correction = Correction(pull=0.1, offset=start.trainable * 0.1)
    for compute in (
        lambda trainer: trainer.train(start, texts(), TURN, correction).update,
        lambda trainer: trainer.gradient(start, texts(), TURN),
    ):
        expected = compute(cpu)
        assert np.linalg.norm(compute(gpu) - expected) < error * np.linalg.norm(expected)


def test_a_run_repeats_and_resumes_on_any_number_of_workers():
    settings = "strategy=scaffold model=mlp fraction=0.5"
    whole = run_on(f"{settings} device=cuda rounds=6")
    run_on(f"{settings} device=cuda rounds=3 workers=2 out=r")
    assert run_on("resume=r rounds=6")["weights_sha256"] == whole["weights_sha256"]
    on_cpu = run_on(f"{settings} device=cpu rounds=6")
    assert whole["test_loss"] == pytest.approx(on_cpu["test_loss"], rel=1e-3)


@pytest.mark.parametrize("model", ["lenet", "resnet20", "mobilenet"])
def test_image_models_repeat_bit_for_bit(pictures, model):
    settings = f"task=image task.path={pictures} model={model} task.augment=crop_flip rounds=2"
    runs = [
        run_on(f"{settings} clients=2 strategy=scaffold local.lr=0.01 device=cuda")
        for _ in range(2)
    ]
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"]


@pytest.mark.parametrize("strategy", choices("strategy"))
def test_every_strategy_scores_as_on_the_cpu(strategy):
    settings = f"strategy={strategy} {network_for(strategy)} clients=6 rounds=2 local.steps=5 personal.epochs=1"
    gpu, cpu = (run_on(f"{settings} device={device}") for device in ("cuda", "cpu"))
    assert gpu["personal_accuracy"] == pytest.approx(cpu["personal_accuracy"], abs=0.02)


@pytest.mark.parametrize("model", ["mlp", "lenet", "gru"])
def test_more_steps_bring_no_more_waits_for_the_gpu(model, pictures, news, tokenizer):
    task = f"task=image task.path={pictures} task.augment=crop_flip"
    if model == "gru":
        task = f"task=ag_news task.path={news} task.tokenizer={tokenizer}"
    config = compose([*task.split(), f"model={model}", "local.clip=1", "local.momentum=0.5"])
    data = load_data(config.data)
    trainer = Trainer.for_run(config.training, data.signature, "cuda")

    def waits(steps):
        local = config.local.model_copy(update={"steps": steps})
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            trainer.train(trainer.initial, data.train, TURN, Correction(pull=0.1), local)
            torch.cuda.set_sync_debug_mode("default")
        return [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]

    waits(1)
    assert waits(6) == waits(2) != []


@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_the_batched_engine_scores_as_the_local_one(pictures, model):
    settings = f"task=image task.path={pictures} model={model} clients=3 rounds=2 local.lr=0.01"
    local, ours = (run_on(f"{settings} device=cuda engine={e}") for e in ("local", "batched"))
    assert ours["test_loss"] == pytest.approx(local["test_loss"], rel=1e-3)


@pytest.mark.parametrize("train", ["all", "lora", "head"])
def test_a_pretrained_model_scores_as_on_the_cpu(news, tokenizer, train):
    model = f"{tiny('bert', tokenizer)} model.train={train} model.dropout=false"
    settings = f"task=ag_news task.path={news} {model} partition=iid clients=2 rounds=2"
    gpu, cpu = (run_on(f"{settings} device={device}") for device in ("cuda", "cpu"))
    assert gpu["test_loss"] == pytest.approx(cpu["test_loss"], rel=1e-2)


def test_flowers_engine_and_deployed_sites_give_the_local_weights(cli):
    settings = "strategy=scaffold model=mlp clients=2 rounds=2 device=cuda"
    cli("deploy", "init", "fed", "--sites", "a,b", "--port", free_port())
    assert cli("deploy", "local", "fed", *settings.split(), "out=deployed")[0] == 0
    assert cli("run", *settings.split(), "engine=flower", "out=flower")[0] == 0
    digests = {summary_of(folder)["weights_sha256"] for folder in ("deployed", "flower")}
    assert digests == {run_on(settings)["weights_sha256"]}
