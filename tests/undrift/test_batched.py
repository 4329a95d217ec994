"""`engine=batched` against `engine=local`."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import network_for, run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import undrift
from conf.compose import compose
from conf.groups import choices
from task.data.examples import Examples
from task.data.signature import Signature
from task.models.groups import Group
from task.objectives.classes import Classes
from task.training.fast import stacking
from task.training.request import Request, Turn
from task.training.sgd import Correction
from task.training.trainer import Trainer
from undrift.engines import batched

SHAPE = [1, 16, 16]


@functools.cache
def trainer_for(model):
    config = compose(["task=mnist", *model.split()])
    return Trainer.for_run(config.training, Signature(classes=list("012"), shape=SHAPE), "cpu")


def requests_for(trainer, sizes, local, frozen=None):
    random, local = np.random.default_rng(0), trainer.local.model_copy(update=local)
    for client, rows in enumerate(sizes):
        noise = random.normal(0, 0.01, (3, len(trainer.initial.trainable))).astype(np.float32)
        corrections = Correction(), Correction(offset=noise[0]), Correction(0.3, noise[1])
        yield Request(
            trainer.initial._replace(trainable=trainer.initial.trainable + noise[2]),
            Examples(
                random.integers(256, size=(rows, *SHAPE), dtype=np.uint8), np.arange(rows) % 3
            ),
            Turn(0, 1, client, work=0.5 if client % 4 == 3 else 1.0),
            corrections[client % 3],
            local,
            None,
            Group.named(trainer.layout, frozen) if frozen else None,
        )


def assert_as_alone(trainer, requests):
    for r, ours in zip(requests, stacking.train_stacked(trainer.passes, requests), strict=True):
        alone = trainer.train(r.start, r.examples, r.turn, r.correction, r.local, frozen=r.frozen)
        assert (ours.examples, ours.steps, ours.reach) == (alone.examples, alone.steps, alone.reach)
        assert ours.loss == pytest.approx(alone.loss, rel=1e-4)
        assert np.linalg.norm(ours.update - alone.update) < 1e-4 * np.linalg.norm(alone.update)


@settings(max_examples=20)
@given(
    model=st.sampled_from(
        ["model=linear", "model=mlp", "model=lenet", "model=lenet model.norm=group"]
    ),
    sizes=st.lists(st.integers(1, 14), min_size=1, max_size=5),
    local=st.fixed_dictionaries(
        {"batch_size": st.integers(2, 6), "lr": st.just(0.01)},
        optional={
            "momentum": st.just(0.5),
            "weight_decay": st.just(0.1),
            "clip": st.just(0.5),
            "epochs": st.just(2),
            "batch_share": st.just(0.4),
        },
    ),
    is_head_frozen=st.booleans(),
)
def test_uneven_clients_end_where_each_would_alone(model, sizes, local, is_head_frozen):
    trainer, frozen = (
        trainer_for(model),
        "head" if is_head_frozen and "linear" not in model else None,
    )
    assert_as_alone(trainer, [*requests_for(trainer, sizes, local, frozen)])


class Ranked(Classes):
    """A loss that is no sum over rows."""

    def loss(self, outputs, labels):
        return outputs[:, 0].logcumsumexp(0).mean() + outputs[:, 1].square().mean()

    def loss_and_slope(self, outputs, labels):
        return super(Classes, self).loss_and_slope(outputs, labels)


@pytest.mark.parametrize("kind", [Classes, Ranked])
@pytest.mark.parametrize("room", [2**25, 2000])
def test_a_large_cohort_under_any_loss_and_in_little_memory(kind, room, monkeypatch):
    trainer, objective = trainer_for("model=linear"), kind(list("012"))
    objective.balance([1, 2, 5])
    monkeypatch.setattr(trainer, "objective", objective)
    monkeypatch.setitem(stacking.STACKED_WEIGHTS, "cpu", room)
    monkeypatch.setattr(stacking, "FED_VALUES", room)
    local = {"batch_size": 4, "lr": 0.01}
    assert_as_alone(trainer, [*requests_for(trainer, [10] * 20 + [3, 17], local)])


@pytest.fixture
def stacks(monkeypatch):
    """The number of clients in each cohort that trained together."""
    sizes = []

    def counted(passes, requests):
        sizes.append(len(requests))
        return stacking.train_stacked(passes, requests)

    monkeypatch.setattr(batched, "train_stacked", counted)
    return sizes


def assert_engines_agree(words):
    for engine in ("local", "batched"):
        run_on(f"{words} engine={engine} out={engine}")
    local, ours = (load_file(f"{out}/model.safetensors") for out in ("local", "batched"))
    for name, expected in local.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-5, rtol=1e-4)


def test_a_run_equals_the_local_one_and_resumes_exactly(stacks):
    words = "strategy=scaffold local.momentum=0.5 model=mlp clients=6 fraction=0.5"
    assert_engines_agree(f"{words} rounds=3")
    assert set(stacks) == {3}
    whole = run_on(f"{words} engine=batched rounds=4")
    assert run_on("resume=batched rounds=4")["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(s, marks=() if s == "fedrep" else pytest.mark.slow) for s in choices("strategy")],
)
def test_every_strategy_scores_as_on_the_local_engine(strategy):
    words = f"strategy={strategy} {network_for(strategy)} clients=4 rounds=3"
    words += "" if strategy == "newton" else " local.steps=3"
    local, ours = (run_on(f"{words} engine={engine}") for engine in ("local", "batched"))
    for key in local.keys() & {"test_loss", "personal_loss"}:
        assert ours[key] == pytest.approx(local[key], rel=1e-4)
    assert (ours["personal_accuracy"], ours["bytes_up"]) == (
        local["personal_accuracy"],
        local["bytes_up"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    ["workers=2", "privacy.secure_aggregation=true", "task=regression model=linear clients=20"],
)
def test_it_goes_with_other_parts(words):
    assert_engines_agree(f"rounds=2 {words}")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("strategy=fedlc", "the strategy has a loss of its own"),
        ("strategy=fedsam", "the strategy takes its own steps"),
        ("local.optimizer=adamw", "local.optimizer is not sgd"),
    ],
)
def test_what_cannot_be_stacked_trains_alone_with_one_note(cli, stacks, words, reason):
    words += " clients=3 rounds=2"
    status, printed = cli("run", *words.split(), "engine=batched", "out=ours")
    assert (status, printed.count(f"one at a time where {reason}"), stacks) == (0, 1, [])
    assert (
        run_on("resume=ours rounds=3")["weights_sha256"]
        == run_on(f"{words.replace('rounds=2', 'rounds=3')}")["weights_sha256"]
    )


def test_a_hook_or_a_layer_with_statistics_prevents_stacking():
    def why(trainer):
        return stacking.fallback_reason(trainer.passes, next(requests_for(trainer, [4], {})))

    assert "without BatchNorm" in why(trainer_for("model=lenet model.norm=batch"))
    assert "on a CPU" in why(trainer_for("model=lenet"))
    with (trainer := trainer_for("model=mlp")).model.register_forward_hook(lambda *_: None):
        assert why(trainer) == "the model has PyTorch hooks"


def test_a_failure_of_the_shared_steps_leaves_no_client_paused(monkeypatch):
    trainer, ended = trainer_for("model=linear"), []
    [r] = requests_for(trainer, [4], {})

    def client():
        try:
            with torch.no_grad():
                trainer.train(r.start, r.examples, r.turn, r.correction)
        finally:
            ended.append(True)

    monkeypatch.setattr(batched, "train_stacked", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        batched.run_interleaved([client])
    assert (ended, torch.is_grad_enabled()) == ([True], True)


@pytest.mark.parametrize("is_one_set", [True, False])
def test_clients_read_their_own_rows_of_one_data_set_or_of_several(is_one_set):
    trainer = trainer_for("model=mlp")
    requests = [*requests_for(trainer, [20] * 3, {"batch_size": 4, "lr": 0.01})]
    for n, request in enumerate(requests):
        whole = requests[0 if is_one_set else n].examples
        own = replace(whole, rows=None, labels=np.arange(20) % 3).select(np.arange(n, 20, n + 2))
        requests[n] = replace(request, examples=own)
    assert_as_alone(trainer, requests)


class DrawingClient(undrift.Client):
    def report(self, start, trained, instructions):
        held = self.context.trainer.layout.read().trainable
        return {"update": (held - start.trainable) * float(torch.rand(()))}


class Drawing(undrift.FedAvg):
    client = DrawingClient


def test_a_later_hook_finds_its_own_weights_in_the_model_and_its_own_random_state():
    assert_engines_agree("strategy._target_=test_batched.Drawing clients=3 rounds=1 local.steps=2")
