"""The local loop and its fast paths against plain PyTorch."""

import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import half_squared_error, regression, two_layers, with_loss
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from conf.compose import compose
from strategies.parts.round_metrics import drift
from task.data.examples import Examples
from task.data.signature import Signature
from task.loading.data import load_data
from task.models import build_model, products, vision
from task.models.groups import Group
from task.models.packed_gru import pack, packed_gru
from task.objectives.classes import Classes
from task.training import schedule
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn
from task.vectors import weighted_sum

TURN = Turn(seed=0, round=1, client=0)
TEXT = Signature(classes=list("abc"), shape=[60])
SCORING = Classes(TEXT.classes)


def texts(count=40):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 24, count)
    tokens = random.integers(50, size=lengths.sum()).astype(
        np.int32
    )  # the last rows are never read
    return Examples(tokens, random.integers(3, size=count), np.cumsum([0, *lengths]))


def text_setup(model, settings=""):
    size = "model.hidden=6" if model == "gru" else ""
    config = compose(
        f"task=ag_news model={model} model.embedding=5 model.embedding_scale=3 {size} "
        f"local.batch_size=3 local.epochs=2 {settings}".split()
    )
    return config.local, build_model(config.training, TEXT, 3)


def padded_logits(model, batch):
    rows = torch.tensor(batch.inputs).long().split(np.diff(batch.offsets).tolist())
    tokens = nn.utils.rnn.pad_sequence(list(rows))
    mask = nn.utils.rnn.pad_sequence([torch.ones(len(row), 1) for row in rows])
    states = nn.functional.embedding(tokens, model.embedding.weight) * model.embedding.scale
    if hasattr(model, "gru"):
        states = model.gru(states)[0]
    counts = mask.sum(0).clamp(min=1 if hasattr(model, "gru") else 16)
    return model.head((states * mask).sum(0) / counts)


def dense_training(model, local, examples, correction):
    """Padded batches, dense gradients and torch.optim.SGD."""
    parameters = list(model.parameters())
    start = nn.utils.parameters_to_vector(parameters).detach()
    optimiser = torch.optim.SGD(parameters, local.lr, local.momentum, 0, local.weight_decay)
    if local.optimizer == "adamw":
        optimiser = torch.optim.AdamW(parameters, local.lr, weight_decay=local.weight_decay)
    batches = schedule.step_rows(local, len(examples), TURN.stream("batches"))
    for rows in itertools.islice(batches, schedule.step_count(local, len(examples))):
        batch = examples.take(rows)
        optimiser.zero_grad()
        nn.functional.cross_entropy(
            padded_logits(model, batch), torch.tensor(batch.labels)
        ).backward()
        if local.clip:
            nn.utils.clip_grad_norm_(parameters, local.clip)
        weights = nn.utils.parameters_to_vector(parameters)
        penalty = correction.pull / 2 * ((weights - start) ** 2).sum()
        if correction.offset is not None:
            penalty = penalty + weights @ torch.tensor(correction.offset)
        penalty.backward()
        optimiser.step()
    return nn.utils.parameters_to_vector(parameters).detach().numpy()


@pytest.mark.parametrize("name", ["bag", "gru"])
@pytest.mark.parametrize(("pull", "offset"), [(0, 0), (0.5, 0), (0, 0.05), (0.5, 0.05)])
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "local.momentum=0.8",
        "local.momentum=0.5 local.weight_decay=0.1 local.clip=0.3 local.accumulate=2",
    ],
)
def test_lazy_rows_and_packing_match_a_dense_padded_loop(name, pull, offset, settings):
    local, model = text_setup(name, settings)
    trainer = Trainer(copy.deepcopy(model), local, SCORING)
    start = trainer.layout.read()
    noise = np.random.default_rng(1).normal(0, offset, len(start.trainable)).astype(np.float32)
    correction = Correction(pull=pull, offset=noise if offset else None)
    trained = trainer.train(start, texts(), TURN, correction)
    expected = dense_training(model, local, texts(), correction)
    assert np.abs(trained.update).max() > 0.05
    np.testing.assert_allclose(trained.weights.trainable, expected, atol=2e-5)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=6))
def test_packed_gru_has_the_states_and_gradients_of_nn_gru(lengths):
    torch.manual_seed(0)
    gru = nn.GRU(3, 4).double()
    embedding, tokens = nn.Embedding(5, 3).double(), torch.randint(5, (sum(lengths),))
    places, batch_sizes = pack(torch.tensor([0, *itertools.accumulate(lengths)]))
    ours = packed_gru(gru, embedding, tokens[places.argsort()], batch_sizes)[places]
    plain = torch.cat([gru(embedding(text))[0] for text in tokens.split(lengths)])
    torch.testing.assert_close(ours, plain)
    direction, sources = torch.randn_like(plain), [embedding.weight, *gru.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(ours, sources, direction),
        torch.autograd.grad(plain, sources, direction),
    )


@pytest.fixture(params=["default", "onednn"])
def either_library(request, monkeypatch):
    chosen = products.onednn_takes if request.param == "onednn" else lambda dtype: False
    monkeypatch.setattr(products, "prefers_onednn", chosen)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize(("narrow", "tolerance"), [(False, 1e-5), (True, 2e-2)])
@pytest.mark.parametrize("lengths", [[1], [8] * 4, [9, 30, 2, 17, 17, 1]])
def test_the_gru_is_the_same_on_either_library(narrow, tolerance, lengths):
    torch.manual_seed(0)
    gru, embedding, tokens = nn.GRU(5, 7), nn.Embedding(90, 5), torch.randint(90, (sum(lengths),))
    places, batch_sizes = pack(torch.tensor([0, *itertools.accumulate(lengths)]))
    with torch.autocast("cpu", enabled=narrow):
        ours = packed_gru(gru, embedding, tokens[places.argsort()], batch_sizes)[places]
    plain = torch.cat([gru(embedding(text))[0] for text in tokens.split(lengths)])
    direction, sources = torch.randn_like(plain), [embedding.weight, *gru.parameters()]
    got, expected = ([y, *torch.autograd.grad(y, sources, direction)] for y in (ours, plain))
    for one, other in zip(got, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def test_the_gru_can_be_fine_tuned_by_a_users_own_loop():
    model, batch = text_setup("gru")[1], texts(4)
    for _ in range(2):
        model(torch.tensor(batch.inputs).long(), torch.tensor(batch.offsets)).sum().backward()
    nn.utils.clip_grad_norm_(model.gru.parameters(), 0.01)
    norm = nn.utils.get_total_norm([weight.grad for weight in model.gru.parameters()])
    assert norm == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    "settings", ["", "model=mlp", "model=mlp local.class_weights=balanced", "task=regression"]
)
@pytest.mark.parametrize(("pull", "offset"), [(0, 0), (0, 0.1), (0.5, 0.1)])
def test_written_gradients_are_autograds(settings, pull, offset):
    config = compose([*settings.split(), "local.accumulate=2", "local.steps=4"])
    data = load_data(config.data)
    fast = Trainer.for_run(config.training, data.signature, "cpu", range(1, 11))
    plain = Trainer(nn.Sequential(copy.deepcopy(fast.model)), fast.local, fast.objective)
    correction = Correction(pull, offset=offset * fast.initial.trainable if offset else None)
    ours, theirs = (t.train(fast.initial, data.train, TURN, correction) for t in (fast, plain))
    np.testing.assert_allclose(ours.update, theirs.update, atol=1e-6)
    assert ours.loss == pytest.approx(theirs.loss)


@pytest.mark.parametrize("shape", [[1, 28, 28], [3, 16, 16], [2, 23, 23]])
@pytest.mark.parametrize(
    "settings", ["local.batch_size=5", "local.batch_size=1 local.momentum=0.5"]
)
def test_lenets_written_passes_are_pytorchs(shape, settings):
    torch.manual_seed(0)
    random, model = np.random.default_rng(0), vision.lenet(shape, 4, "none")
    images = random.random((11, *shape), np.float32)
    images[:, :, :10] = 0.5  # a plain background, on which a pool's four values are equal
    examples = Examples(images, random.integers(4, size=11))
    local = compose([*settings.split(), "local.weight_decay=0.01"]).local
    fast, plain = (Trainer(m, local, SCORING) for m in (model, nn.Sequential(copy.deepcopy(model))))
    ours, theirs = (t.train(fast.initial, examples, TURN, Correction()) for t in (fast, plain))
    np.testing.assert_allclose(ours.update, theirs.update, atol=1e-6)
    assert ours.loss == pytest.approx(theirs.loss)
    many = Examples(random.random((150, *shape), np.float32), np.zeros(150, int))
    outputs = [trainer.predict(ours.weights, many) for trainer in (fast, plain)]
    np.testing.assert_allclose(*outputs, atol=1e-6)


def test_frozen_weights_have_no_gradient_even_with_decay():
    config = compose(["model=mlp", "local.weight_decay=0.1"])
    data = load_data(config.data)
    trainer = Trainer.for_run(config.training, data.signature, "cpu")
    head = Group.named(trainer.layout, "head")
    whole, held = (
        trainer.gradient(trainer.initial, data.train, TURN, frozen=group) for group in (None, head)
    )
    assert head.take(whole).any()
    np.testing.assert_array_equal(held, head.put(whole, np.zeros(head.size())))


def test_a_hook_on_lenet_is_called_in_training_and_in_prediction():
    model, calls = vision.lenet([1, 16, 16], 4, "none"), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    trainer = Trainer(model, compose(["local.steps=3"]).local, SCORING)
    examples = Examples(np.ones((4, 1, 16, 16), np.float32), np.arange(4))
    trainer.train(trainer.initial, examples, TURN, Correction())
    assert len(calls) == 3
    trainer.predict(trainer.initial, examples)
    assert len(calls) == 4


def test_texts_scored_in_order_of_length_come_back_in_their_own():
    local, model = text_setup("gru", "")
    trainer, examples = Trainer(model, local, SCORING), texts()
    singly = [
        trainer.predict(trainer.initial, examples.take(np.array([n])))[0]
        for n in range(len(examples))
    ]
    np.testing.assert_allclose(trainer.predict(trainer.initial, examples), singly, atol=1e-5)


def test_lenet_pooled_first_and_channels_last_is_the_plain_one():
    ours, images = vision.lenet([3, 20, 20], 4, "none"), torch.randn(5, 3, 20, 20)
    layers = list(copy.deepcopy(ours).to(memory_format=torch.contiguous_format))
    plain = nn.Sequential(*(layers[n] for n in (0, 3, 2, 4, 7, 6)), *layers[8:])
    gradients = [
        torch.autograd.grad(m(images).square().sum(), [*m.parameters()]) for m in (ours, plain)
    ]
    torch.testing.assert_close(*gradients)


def train_regression(settings):
    trainer = Trainer(two_layers(), compose(settings.split()).local, with_loss(half_squared_error))
    return trainer.train(trainer.layout.read(), regression(0, 29), TURN, Correction())


def test_accumulating_equals_a_larger_batch():
    small, large = map(
        train_regression, ["local.batch_size=4 local.accumulate=3", "local.batch_size=12"]
    )
    assert (small.steps, small.examples) == (large.steps, large.examples) == (3, 29)
    assert small.loss == pytest.approx(large.loss)
    np.testing.assert_allclose(small.update, large.update, atol=1e-6)


def test_clipping_bounds_the_step():
    update = train_regression("local.steps=1 local.clip=0.01").update
    assert np.linalg.norm(update) == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("constant", [1] * 5),
        ("linear", [1, 0.7, 0.4, 0.1, 0.1]),
        ("cosine", [1, 0.775, 0.325, 0.1, 0.1]),
    ],
)
def test_schedule_over_rounds(kind, rates):
    local = compose([f"local.schedule={kind}", "local.lr=1", "rounds=4"]).local
    assert [schedule.learning_rate(local, r) for r in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["bag", "gru"])
def test_low_precision_stays_near_fp32(name, precision):
    local, model = text_setup(name, "local.steps=4 local.epochs=null")
    start = Trainer(model, local, SCORING).layout.read()
    full, low = (
        Trainer(model, local, SCORING, precision=p).train(start, texts(), TURN, Correction()).update
        for p in ("fp32", precision)
    )
    assert 0 < np.linalg.norm(low - full) < 0.05 * np.linalg.norm(full)


def test_fp16_retries_a_gradient_that_overflows():
    local = compose(["local.steps=1", "local.lr=1e-4"]).local
    examples = Examples(np.ones((4, 3), np.float32), np.full(4, 500, np.float32))
    updates = []
    for precision in ("fp32", "fp16"):
        trainer = Trainer(two_layers(), local, with_loss(half_squared_error), precision=precision)
        updates.append(trainer.train(trainer.layout.read(), examples, TURN, Correction()).update)
    np.testing.assert_allclose(updates[1], updates[0], rtol=0.02, atol=1e-4)


def test_adamw_with_a_pull_matches_pytorchs_on_the_penalised_loss():
    local, model = text_setup("bag", "local.optimizer=adamw local.lr=0.01 local.weight_decay=0.1")
    trainer, correction = Trainer(copy.deepcopy(model), local, SCORING), Correction(pull=0.5)
    trained = trainer.train(trainer.layout.read(), texts(), TURN, correction)
    expected = dense_training(model, local, texts(), correction)
    np.testing.assert_allclose(trained.weights.trainable, expected, atol=1e-4)


def test_drift_by_hand():
    updates = list(np.array([[3, 0], [0, 3], [-3, 0]], np.float32))
    figures = drift(updates, [1 / 3] * 3)
    assert figures == pytest.approx({"drift_spread": 8**0.5, "drift_cosine": -1 / 3})
    assert drift(updates[:1], [1.0]) == {"drift_spread": 0}


def test_sums_are_taken_in_float64():
    vectors = [np.full(70_000, value, np.float32) for value in (1e8, 1, -1e8)]
    assert (weighted_sum(vectors, [1, 1, 1]) == 1).all()
