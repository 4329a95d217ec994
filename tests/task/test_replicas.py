"""A replica's steps against the ordinary ones. On a CPU, a tape stands in for the CUDA graph."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from helpers import run_on
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from conf.compose import compose
from conf.groups import choices
from task.data.examples import Examples
from task.models import vision
from task.models.dense import Mlp
from task.models.groups import Group
from task.models.text import BagClassifier, GruClassifier
from task.objectives.classes import Classes
from task.training.fast import graphs, replica
from task.training.fast.graphs import _have_same_bits
from task.training.fast.replicas import Replicas
from task.training.pixels import Pixels
from task.training.process import configure_process
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn
from undrift.engines import batched
from undrift.engines.batched import run_interleaved

HAS_GPU = torch.cuda.is_available()
NO_GPU = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
SHAPE = [3, 16, 16]


class Tape(TorchDispatchMode):
    """A CUDA graph's stand-in. It too repeats kernels on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        results = kernel(*args, **(kwargs or {}))
        if not kernel.is_view:
            places = [r.detach() for r in tree_leaves(results) if isinstance(r, torch.Tensor)]
            self.calls.append((kernel, *given, places))
        return results

    def replay(self):
        for kernel, args, kwargs, places in self.calls:
            results = [
                r for r in tree_leaves(kernel(*args, **kwargs)) if isinstance(r, torch.Tensor)
            ]
            for place, result in zip(places, results, strict=True):
                place.copy_(result)


def taped(work, _):
    with Tape() as tape:
        work()
    return tape.replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request, monkeypatch):
    configure_process(1)
    monkeypatch.setattr(replica, "STEPS_AT_ONCE", 1)
    monkeypatch.setattr(batched, "fallback_reason", lambda *_: "none is stacked here")
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "capture", taped)
    return request.param


def with_dropout():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
    return vision.ChannelsLast(*layers, nn.Linear(4 * 14 * 14, 3))


MODELS = {
    "dropout": with_dropout,
    "mlp": lambda: Mlp(768, 8, 3),
    "lenet": lambda: vision.lenet(SHAPE, 3, "none"),
    "resnet": lambda: vision.resnet(SHAPE, 3, "batch", 8),
    "gru": lambda: GruClassifier(50, 8, 3.0, 8, 3),
    "bag": lambda: BagClassifier(50, 8, 3.0, 3, 16),
}


@functools.cache
def rows_for(is_text):
    draw = np.random.default_rng(0)
    labels = draw.integers(3, size=60)
    if not is_text:
        return Examples(draw.integers(256, size=(60, *SHAPE), dtype=np.uint8), labels)
    offsets = np.cumsum([0, *draw.integers(1, 22, size=60)])
    return Examples(draw.integers(50, size=offsets[-1], dtype=np.int32), labels, offsets)


@functools.cache
def local_for(settings):
    given = f"local.batch_size=4 local.epochs=2 local.lr=0.01 {settings}"
    return compose(given.split()).local


def trainers(build, device, settings="", precision="fp32", is_balanced=False):
    """Return one that takes ordinary steps, and one that takes them on replicas."""
    torch.manual_seed(0)
    model, objective = build(), Classes(list("abc"))
    if hasattr(model, "embedding"):
        model.embedding.sparse = False  # as on a GPU
    if is_balanced:
        objective.balance([1, 2, 5])
    pixels = None if hasattr(model, "embedding") else Pixels(True, "crop_flip")
    given = local_for(settings), objective, device, precision, pixels
    ordinary, ours = (Trainer(copy.deepcopy(model), *given) for _ in range(2))
    ours._replicas = Replicas(ours.passes)
    return ordinary, ours


def sharpness_aware(step):
    gradient = step.gradient()
    noise = 1e-3 * torch.randn_like(gradient) + 1e-3 * torch.rand(()).item()
    step.descend(step.gradient(step.weights + 0.05 * gradient) / step.number + noise)


def client(trainer, number, server_round, correction, frozen=None):
    """Train uneven clients from different weights, and return all that a later hook can see."""
    rows = rows_for(trainer.feeder.pixels is None).select(np.arange(number, 9 + 7 * number))
    start = trainer.initial._replace(trainable=trainer.initial.trainable * (1 - number / 50))
    if correction == "offset":
        correction = Correction(pull=0.1, offset=start.trainable * (number / 9))
    frozen = frozen and Group.named(trainer.layout, frozen)
    trained = trainer.train(start, rows, Turn(0, server_round, number), correction, frozen=frozen)
    left = trainer.layout.read().sha256()
    draws = torch.rand(2).tolist(), torch.rand(2, device=trainer.device).tolist()
    return trained, (trained.weights.sha256(), left, trained.loss, trained.examples, draws)


def both_ways(ordinary, ours, correction=Correction(), frozen=None):  # noqa: B008
    """Ours are interleaved, and their later rounds replay."""
    for server_round in (1, 2, 3):
        given = [(number, server_round, correction, frozen) for number in range(3)]
        calls = [functools.partial(client, ours, *each) for each in given]
        found = run_interleaved(calls)[0]
        yield from zip((client(ordinary, *each) for each in given), found, strict=True)


def assert_same_bits(ordinary, ours, *arguments):
    for (_, expected), (_, found) in both_ways(ordinary, ours, *arguments):
        assert found == expected


def assert_replayed(trainer, caplog):
    assert "CUDA graphs" not in caplog.text
    replicas = trainer._replicas._idle
    assert len(replicas) > 1
    assert all(each._graphs._graphs for each in replicas)


@pytest.mark.parametrize(
    ("settings", "correction", "frozen"),
    [
        ("", Correction(), None),
        ("local.momentum=0.9 local.weight_decay=0.01 local.clip=0.5", "offset", None),
        (
            "local.schedule=cosine local.schedule_rounds=3 local.accumulate=2",
            "offset",
            "head",
        ),
        ("local.optimizer=adamw local.weight_decay=0.1", "offset", "body"),
        ("local.momentum=0.5 local.weight_decay=0.01", Correction(step=sharpness_aware), None),
        ("local.clip=1 local.accumulate=2", Correction(step=sharpness_aware), "head"),
    ],
)
def test_every_correction_gives_the_ordinary_bits(device, caplog, settings, correction, frozen):
    ordinary, ours = trainers(with_dropout, device, settings, is_balanced=bool(frozen))
    assert_same_bits(ordinary, ours, correction, frozen)
    assert_replayed(ours, caplog)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=NO_GPU)])
@pytest.mark.parametrize("name", ["mlp", "lenet", "resnet", "gru", "bag"])
def test_every_kind_of_model_gives_the_ordinary_bits(device, caplog, name, precision):
    if device == "cpu" and precision == "bf16":
        pytest.skip("only a GPU replays")
    ordinary, ours = trainers(MODELS[name], device, "local.momentum=0.5", precision)
    for (expected, bits), (found, our_bits) in both_ways(ordinary, ours, "offset"):
        if name in ("gru", "bag"):  # whose ordinary step has no padding
            error = 1e-6 if precision == "fp32" else 1e-3
            assert found.update == pytest.approx(expected.update, abs=error)
        else:
            assert our_bits == bits
    assert_replayed(ours, caplog)


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(name, marks=() if name == "scaffold" or HAS_GPU else pytest.mark.slow)
        for name in choices("strategy")
        if name != "newton"
    ],
)
def test_replayed_steps_change_no_bit_of_a_run(device, caplog, strategy, monkeypatch):
    def with_replicas(trainer, *arguments, build=Trainer.__init__, **keywords):
        build(trainer, *arguments, **keywords)
        trainer._replicas = Replicas(trainer.passes)

    monkeypatch.setattr(Trainer, "__init__", with_replicas)
    settings = f"strategy={strategy} model=mlp clients=4 rounds=3 local.steps=5 personal.epochs=1"
    local, ours = (run_on(f"{settings} device={device} engine={e}") for e in ("local", "batched"))
    assert ours | {"seconds": 0} == local | {"seconds": 0}
    assert caplog.text.count("CUDA graphs") == caplog.text.count("a loss of its own")


class WithSideEffect(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.layer, self.effect = nn.Linear(768, 3), effect
        self.register_buffer("calls", torch.zeros(()))
        self.counts = {"steps": 0}

    def forward(self, images):
        return self.layer(images.flatten(1)) * self.effect(self, images)


def replacing_a_buffer(model, _):
    model.calls = model.calls + 1
    return 1 / model.calls


def keeping_its_input(model, images):
    model.last = images
    return 1


def counting_in_a_dict(model, _):
    model.counts["steps"] += 1
    return 1


def waiting_unseen(_, images):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
    return nn.functional.dropout(images.new_ones(3), 0.2)


def only_while_captured(_, images):
    is_taped = isinstance(_get_current_dispatch_mode(), Tape)
    return 1 + (is_taped or (images.is_cuda and torch.cuda.is_current_stream_capturing()))


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda _, __: torch.rand(()).item(), "draws random numbers"),
        (lambda _, __: 1 + 0 * random.random(), "random numbers on the CPU"),
        (lambda _, __: 1 + 0 * np.random.rand(), "random numbers on the CPU"),
        (replacing_a_buffer, "sets an attribute"),
        (keeping_its_input, "sets an attribute"),
        (lambda _, images: 2 if images.mean() > -0.2 else 1, "reads a value from the GPU"),
        (counting_in_a_dict, "sets an attribute"),
        (only_while_captured, "first replay differed"),
        (waiting_unseen, "cannot be captured"),
    ],
)
def test_what_a_graph_would_skip_is_noted_and_still_done(device, caplog, effect, reason):
    if device == "cpu" and reason.startswith(("draws", "reads", "cannot")):
        pytest.skip("only a GPU can tell")
    assert_same_bits(*trainers(lambda: WithSideEffect(effect), device))
    assert caplog.text.count(reason) == 1


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.rnn = nn.LSTM(48, 4, 2, batch_first=True, dropout=dropout).requires_grad_(False)
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        return self.head(self.rnn(images.view(-1, 16, 48))[0].mean(1))


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_a_frozen_rnn_gives_the_ordinary_bits(device, caplog, dropout):
    assert_same_bits(*trainers(lambda: Recurrent(dropout), device))
    assert ("RNN's dropout" in caplog.text) == bool(dropout)


def test_the_check_compares_the_bits_of_any_tensors():
    image = torch.ones(2, 3, 1, 1).to(memory_format=torch.channels_last)
    empty, state = torch.from_numpy(np.empty(0, np.float32)), torch.zeros(2, dtype=torch.uint8)
    given = [state, image, empty, torch.tensor(np.nan), torch.arange(4)[::4], torch.tensor(0.0)]
    assert _have_same_bits(given, [tensor.clone() for tensor in given])
    assert not _have_same_bits(given, [*given[:-1], torch.tensor(-0.0)])
    assert not _have_same_bits(given, [state + 1, *given[1:]])


def test_hooks_and_an_own_loss_see_every_step(device, caplog):
    _, ours = trainers(with_dropout, device)
    given, calls = (ours.initial, rows_for(False), Turn(0, 1, 0), Correction()), []
    run_interleaved(
        [lambda: ours.train(*given, loss=lambda batch: calls.append("loss") or batch.loss)]
    )
    ours.model.register_forward_hook(lambda *_: calls.append("hook"))
    run_interleaved([lambda: ours.train(*given)])
    assert calls == ["loss"] * 30 + ["hook"] * 30
    assert "a loss of its own" in caplog.text
    assert "PyTorch hooks" in caplog.text


def test_a_change_to_the_model_reaches_its_replicas(device):
    ordinary, ours = trainers(with_dropout, device)
    assert_same_bits(ordinary, ours)
    ordinary.model[3].p = ours.model[3].p = 0.6
    assert_same_bits(ordinary, ours)


def test_an_error_in_one_clients_rule_spares_the_others(device):
    ordinary, ours = trainers(with_dropout, device)

    def failing(step):
        step.descend(step.gradient() * (1 / (3 - step.number)))

    def unlucky():
        with pytest.raises(ZeroDivisionError):
            client(ours, 1, 1, Correction(step=failing))

    lucky = functools.partial(client, ours, 2, 1, Correction())
    [(_, found), _], _ = run_interleaved([lucky, unlucky])
    assert found == client(ordinary, 2, 1, Correction())[1]
