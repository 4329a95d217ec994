"""DP-SGD's step and its accountant, against plain formulas."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from tiny_models import tiny
from torch import nn

from conf.compose import compose
from strategies.privacy.accountant import Releases, epsilon_of, noise_for
from task.data.examples import Examples
from task.loading.data import load_data
from task.models.dense import Mlp
from task.models.groups import Group
from task.objectives.classes import Classes
from task.training.clipping import Clipping
from task.training.dp_sgd import DpSgd
from task.training.noise import BLOCK, Noise
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

TURN = Turn(0, 1, 0)


def prepared(overrides):
    config = compose(overrides.split())
    data = load_data(config.data)
    return Trainer.for_run(config.training, data.signature, "cpu"), data.train


def clipped_sum(trainer, examples, limit, frozen=None):
    passes = trainer.passes
    passes.begin_training(np.random.default_rng(0), None, frozen)
    totals = [torch.zeros(trainer.layout.shapes[n]) for n in passes.unfrozen]
    Clipping(passes, limit).add_to(totals, examples, np.arange(len(examples)))
    return torch.cat([total.ravel() for total in totals]).numpy()


def assert_clips_each_row(trainer, examples, frozen=None):
    """The limit is the median norm, so that some rows are cut and some are not."""
    each = [examples.select(np.array([row])) for row in range(len(examples))]
    gradients = np.array([trainer.gradient(trainer.initial, e, TURN, frozen=frozen) for e in each])
    gradients -= np.float32(trainer.local.weight_decay) * trainer.initial.trainable
    norms = np.linalg.norm(gradients, axis=1)
    limit = float(np.median(norms))
    expected = np.minimum(1, limit / norms) @ gradients
    if frozen:
        expected = Group(trainer.layout, {*trainer.layout.trainable} - frozen.names).take(expected)
    found = clipped_sum(trainer, examples, limit, frozen)
    np.testing.assert_allclose(found, expected, atol=1e-4 * limit)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=linear",
        "model=mlp",
        "task=regression",
        "task=image task.path={pictures} task.size=16 model=lenet",
        "task=image task.path={pictures} task.size=16 model=resnet20 model.norm=group",
        "task=ag_news task.path={news} task.tokenizer={tokenizer} model=bag",
        "task=ag_news task.path={news} task.tokenizer={tokenizer} model=gru",
    ],
)
def test_each_rows_gradient_is_clipped_on_its_own(overrides, pictures, news, tokenizer):
    trainer, rows = prepared(overrides.format(pictures=pictures, news=news, tokenizer=tokenizer))
    assert_clips_each_row(trainer, rows.select(np.arange(5)))


@pytest.mark.parametrize("train", ["lora", "head"])
def test_so_is_a_pretrained_models(train, news, tokenizer):
    model = f"{tiny('bert', tokenizer)} model.train={train} model.dropout=false"
    trainer, rows = prepared(f"task=ag_news task.path={news} {model}")
    assert_clips_each_row(trainer, rows.select(np.arange(5)))


def test_a_frozen_layer_takes_no_part_in_the_norm():
    trainer, rows = prepared("model=mlp")
    assert_clips_each_row(trainer, rows.select(np.arange(5)), Group.named(trainer.layout, "head"))


class Branching(nn.Linear):
    def forward(self, input):
        return super().forward(input) * (2 if input.sum() > 0 else 1)


class Centring(nn.Linear):
    def forward(self, input):
        return super().forward(input - input.mean(0) / 2)


@pytest.mark.parametrize("kind", [Branching, Centring])
def test_a_model_that_branches_or_mixes_rows_gets_one_at_a_time(kind):
    inputs = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    trainer = Trainer(kind(3, 2), compose([]).local, Classes("ab"))
    assert_clips_each_row(trainer, Examples(inputs, np.arange(5) % 2))


@pytest.mark.parametrize("build", [lambda: Mlp(3, 4, 2), lambda: nn.Linear(3, 2)])
@given(st.lists(st.floats(width=32), min_size=3, max_size=3), st.sampled_from([1, 1e-20, 1e18]))
@settings(max_examples=15)
def test_no_row_moves_the_sum_by_more_than_the_limit(build, row, scale):
    torch.manual_seed(0)
    trainer = Trainer(build(), compose([]).local, Classes("ab"))
    trainer.layout.write(trainer.initial._replace(trainable=trainer.initial.trainable * scale))
    rows = Examples(np.float32([[1, 2, 3], [0, -1, 1], row]), np.array([0, 1, 1]))
    without, whole = (clipped_sum(trainer, rows.select(np.arange(n)), 0.5) for n in (2, 3))
    assert np.linalg.norm(whole - without) <= 0.5 * (1 + 1e-4)


def test_without_noise_or_clipping_and_with_every_row_it_is_gradient_descent():
    trainer, rows = prepared("model=mlp local.batch_size=5000 local.steps=3 local.momentum=0.5")
    offset = np.full_like(trainer.initial.trainable, 0.01)
    given = trainer.initial, rows, TURN, Correction(0.3, offset=offset), trainer.local
    private, plain = trainer.train_privately(*given, DpSgd(1, 1e6, 0, b"k")), trainer.train(*given)
    np.testing.assert_allclose(private.update, plain.update, atol=1e-6)
    assert private.reach == plain.reach
    assert math.isnan(private.loss)


def test_a_step_is_a_poisson_sample_and_noise_over_the_expected_batch():
    """Row n pulls on weight n alone, so a step shows who was in it."""
    trainer, _ = prepared("model=linear")
    trainer.passes.begin_training(np.random.default_rng(0), None, None)
    trainer.layout.write(trainer.initial._replace(trainable=0 * trainer.initial.trainable))
    rows = Examples(1e6 * np.eye(64, dtype=np.float32)[:20], np.zeros(20, np.int64))
    steps = DpSgd(0.1, 3.0, 0.01, b"k").gradients(trainer.passes, rows)
    weights = np.array([next(steps)[0].numpy() for _ in range(1000)])
    norms = np.linalg.norm(weights[:, :, :20], axis=1)
    is_in = norms > 0.75
    assert norms[is_in].mean() == pytest.approx(3 / 2, rel=0.01)
    sizes = is_in.sum(1)
    assert (sizes.mean(), sizes.var()) == pytest.approx((2, 1.8), rel=0.1)
    assert weights[sizes == 0].std() == pytest.approx(0.01 * 3 / 2, rel=0.02)


def test_noise_is_gaussian_into_its_tails_and_follows_its_secret():
    values = Noise(b"k", 2.0).draw(2_000_000).numpy() / 2
    assert stats.kstest(values[::20], "norm").pvalue > 0.01
    for far in (3, 3.5, 4):
        expected = stats.norm.sf(far) * len(values)
        for side in (values > far, values < -far):
            assert abs(side.sum() - expected) < 4 * expected**0.5
    assert abs(np.corrcoef(values[:BLOCK], values[BLOCK : 2 * BLOCK])[0, 1]) < 0.02
    assert Noise(b"k", 1).draw(9).numpy() == pytest.approx(values[:9])
    assert Noise(b"other", 1).draw(9).numpy() != pytest.approx(values[:9])


def gaussian_epsilon(shift, delta):
    """The closed form of Balle and Wang (2018), for two means `shift` deviations apart."""

    def excess(epsilon):
        upper, lower = (stats.norm.cdf(s * shift / 2 - epsilon / shift) for s in (1, -1))
        return upper - math.exp(epsilon) * lower - delta

    return optimize.brentq(excess, 0, 200)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_epsilon_without_sampling_is_the_closed_form(is_replaced):
    found = epsilon_of([Releases(1, 4, 9), Releases(1, 2, 1), Releases(1, 4, 3)], 1e-6, is_replaced)
    assert 1 <= found / gaussian_epsilon(1 + is_replaced, 1e-6) < 1.003


def test_epsilon_with_sampling_is_an_independent_accountants():
    """Microsoft's prv-accountant 0.2 puts it between 1.818 and 1.838; Rényi's bound is 2.101."""
    whole = epsilon_of([Releases(0.01, 1, 1000)], 1e-5)
    assert 1.818 < whole < 1.838
    assert epsilon_of([Releases(0.01, 1, n) for n in (1, 399, 600)], 1e-5) == whole
    assert epsilon_of([Releases(0.01, 1, 0)], 1e-5) == 0


def test_tiny_noise_and_tiny_deltas_still_get_a_bound():
    assert 5000 < epsilon_of([Releases(1, 0.01, 1)], 1e-5) < 1e4
    assert 1 < epsilon_of([Releases(1, 1, 1)], 1e-30) / gaussian_epsilon(1, 1e-30) < 1.1


@pytest.mark.parametrize(("target", "rate", "times"), [(1, 0.01, 2000), (0.05, 1, 3), (8, 0.2, 10)])
def test_derived_noise_just_meets_its_target(target, rate, times):
    noise = noise_for(target, 1e-5, rate, times)
    assert 0.99 * target < epsilon_of([Releases(rate, noise, times)], 1e-5) <= target
