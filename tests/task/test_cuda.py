"""Run with `make test-gpu`. They skip without a GPU."""

import copy
import functools
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
from helpers import network_for, run_on, summary_of
from test_trainer import SCORING, TURN, text_setup, texts
from tiny_models import tiny
from torch import nn

from conf.compose import compose
from conf.groups import choices
from strategies.parts.round_metrics import drift
from task.data.examples import Examples
from task.loading.data import load_data
from task.objectives.classes import Classes
from task.training.dp_sgd import DpSgd
from task.training.process import configure_process
from task.training.sgd import Correction
from task.training.trainer import Trainer
from task.vectors import LONG, adding_on, weighted_sum
from undrift.engines import batched
from undrift.engines.flower_tools import free_port

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def settings_for(model, pictures, news, tokenizer):
    if model in ("bag", "gru"):
        return f"task=ag_news task.path={news} task.tokenizer={tokenizer} model={model}"
    return f"task=image task.path={pictures} task.augment=crop_flip model={model}"


@pytest.mark.parametrize("name", ["bag", "gru"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_training_matches_the_cpu(name, precision, error):
    configure_process(1)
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
    settings += " clients=2 strategy=scaffold local.lr=0.01 local.batch_size=4 device=cuda"
    runs = [run_on(f"{settings} engine={engine}") for engine in ("local", "batched")]
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"]


@pytest.mark.parametrize("strategy", choices("strategy"))
def test_every_strategy_scores_as_on_the_cpu(strategy):
    settings = f"strategy={strategy} {network_for(strategy)} clients=6 rounds=2 local.steps=5 personal.epochs=1"
    gpu, cpu = (run_on(f"{settings} device={device}") for device in ("cuda", "cpu"))
    assert gpu["personal_accuracy"] == pytest.approx(cpu["personal_accuracy"], abs=0.02)


@pytest.mark.parametrize("model", ["mlp", "lenet", "gru"])
def test_more_steps_bring_no_more_waits_for_the_gpu(model, pictures, news, tokenizer):
    settings = settings_for(model, pictures, news, tokenizer)
    config = compose([*settings.split(), "local.clip=1", "local.momentum=0.5"])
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


@pytest.mark.parametrize("model", ["mlp", "lenet", "gru"])
def test_private_training_matches_the_cpu(model, pictures, news, tokenizer):
    config = compose(settings_for(model, pictures, news, tokenizer).split())
    data, private = load_data(config.data), DpSgd(0.2, 0.5, 0.1, b"secret")
    local = config.local.model_copy(update={"steps": 3})
    trainers = (Trainer.for_run(config.training, data.signature, d) for d in ("cuda", "cpu"))
    gpu, cpu = (
        t.train_privately(t.initial, data.train, TURN, Correction(pull=0.1), local, private).update
        for t in trainers
    )
    assert np.linalg.norm(gpu - cpu) < 1e-3 * np.linalg.norm(cpu)


def test_a_gpu_adds_updates_to_the_bits_of_a_cpu():
    updates = np.random.default_rng(0).normal(size=(5, LONG)).astype(np.float32)
    shares = np.random.default_rng(1).dirichlet(np.ones(5))
    with adding_on(torch.device("cuda")):
        total, figures = weighted_sum(updates, shares), drift(updates, shares)
    assert total.tobytes() == weighted_sum(updates, shares).tobytes()
    assert figures == pytest.approx(drift(updates, shares), rel=1e-9)


class Attending(nn.Module):
    def __init__(self, pools=False):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 1, 64, batch_first=True)
        self.pool = nn.AdaptiveAvgPool2d((3, 1)) if pools else None

    def forward(self, rows):
        states = self.layer(rows)
        return self.pool(states)[..., 0] if self.pool else states.mean(1)[:, :3]


def attending_updates(model, precision):
    draw, config = np.random.default_rng(0), compose(["local.batch_size=2"])
    rows = Examples(draw.normal(size=(12, 1024, 64)).astype(np.float32), draw.integers(3, size=12))
    configure_process(1)
    for is_replayed in (True, False, False, False):
        given = copy.deepcopy(model), config.local, Classes(list("abc")), "cuda", precision
        trainer = Trainer(*given)
        train = functools.partial(trainer.train, trainer.initial, rows, TURN, Correction())
        yield (batched.run_interleaved([train])[0][0] if is_replayed else train()).update


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_attention_over_long_rows_repeats_bit_for_bit(precision):
    assert len({update.tobytes() for update in attending_updates(Attending(), precision)}) == 1


def test_a_layer_that_cannot_repeat_is_named_and_still_trains(caplog):
    first, *others = attending_updates(Attending(pools=True), "fp32")
    assert "not repeat bit for bit: on a GPU, adaptive_avg_pool2d_backward" in caplog.text
    assert first.any()
    assert all(other == pytest.approx(first, abs=1e-5) for other in others)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu_opens_no_context_on_the_first():
    script = """
        import torch
        from conf.compose import compose
        from task.loading.data import load_data
        from task.training.sgd import Correction
        from task.training.trainer import Trainer, Turn
        config = compose(["model=mlp"])
        data = load_data(config.data)
        trainer = Trainer.for_run(config.training, data.signature, "cuda:1")
        trained = trainer.train(trainer.initial, data.train, Turn(0, 1, 0), Correction())
        trainer.predict(trained.weights, data.train)
        assert [*map(torch._C._cuda_hasPrimaryContext, (0, 1))] == [False, True]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


SMALL_RUN = "strategy=scaffold model=mlp clients=2 rounds=2 device=cuda"


def test_deployed_sites_give_the_local_weights(cli):
    cli("deploy", "init", "fed", "--sites", "a,b", "--port", free_port())
    status, printed = cli("deploy", "local", "fed", *SMALL_RUN.split(), "out=deployed")
    assert status == 0, printed
    assert summary_of("deployed")["weights_sha256"] == run_on(SMALL_RUN)["weights_sha256"]


def test_flowers_engine_gives_the_local_weights(cli):
    pytest.importorskip("ray")
    assert cli("run", *SMALL_RUN.split(), "engine=flower", "out=flower")[0] == 0
    assert summary_of("flower")["weights_sha256"] == run_on(SMALL_RUN)["weights_sha256"]
