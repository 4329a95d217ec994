"""Aggregation rules and server optimisers against hand values, properties and Flower's own."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as flower
from flwr.server.strategy import aggregate as flower_rules
from helpers import UNEQUAL, Toy, two_layers
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.groups import choices
from strategies.base.replies import Reply, Role
from strategies.parts import crf
from strategies.parts.pooling import pool
from strategies.parts.server_opt import server_step
from strategies.runtime.lookup import find_aggregator

SPECIFIED = "bias=1 cosine_weight=2 distance_weight=1 norm_weight=0.5 coupling=1"
SEEDS = st.integers(0, 10**6)


def rule(name, settings=""):
    given = [f"aggregator.{setting}" for setting in settings.split()]
    return find_aggregator(compose([f"aggregator={name}", *given]))


RULES = {name: rule(name) for name in choices("aggregator")}


def combined(aggregator, vectors, counts=None):
    counts = np.ones(len(vectors)) if counts is None else np.array(counts, float)
    return aggregator.combine(list(np.array(vectors, np.float32)), counts / counts.sum())


def cohort(seed, clients=7, size=12):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=size) + random.normal(size=(clients, size))
    return vectors.astype(np.float32), random.integers(1, 50, clients)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("median", 2),
        ("trimmed_mean", 7 / 3),
        ("krum", 1),
        ("multi_krum", 1.75),
        ("geometric_median", 2),
    ],
)
def test_five_scalars_by_hand(name, expected):
    assert combined(RULES[name], [[0], [1], [2], [4], [100]]) == pytest.approx(expected, abs=1e-3)


def test_median_of_an_even_cohort_is_between_the_middle_two():
    assert combined(RULES["median"], [[0], [1], [3], [9]]) == 2


def test_krum_gives_a_tie_to_the_lower_id():
    assert combined(rule("krum", "attackers=0"), [[5], [0], [1]]) == 0


def test_the_number_trimmed_is_not_rounded_down_by_floats():
    vectors = [[0.0]] * 71 + [[1.0]] * 29
    assert combined(rule("trimmed_mean", "trim=0.29"), vectors) == [0]


def test_trimming_nothing_is_the_plain_mean():
    vectors, counts = cohort(0)
    result = combined(rule("trimmed_mean", "trim=0.0"), vectors, counts)
    np.testing.assert_allclose(result, vectors.mean(0), atol=1e-6)


def test_one_step_of_rfa_by_hand():
    # From the mean 2, the distances are 2, 1 and 3, and the weights go as 1/2, 1 and 1/3.
    assert combined(rule("rfa", "iterations=1"), [[0], [1], [5]]) == pytest.approx(16 / 11)


@pytest.mark.parametrize("name", RULES)
@given(SEEDS)
def test_equal_updates_come_back(name, seed):
    vectors, counts = cohort(seed)
    result = combined(RULES[name], [vectors[0]] * len(counts), counts)
    np.testing.assert_allclose(result, vectors[0], atol=1e-6)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"crf"}))
@given(SEEDS)
def test_rules_follow_a_translation(name, seed):
    (vectors, counts), shift = cohort(seed), cohort(seed + 1)[0][0] * 10
    moved = combined(RULES[name], vectors + shift, counts)
    np.testing.assert_allclose(moved, combined(RULES[name], vectors, counts) + shift, atol=1e-3)


@given(SEEDS, st.integers(5, 12))
def test_rules_agree_with_flowers(seed, clients):
    vectors, counts = cohort(seed, clients)
    weighted = [([v], int(n)) for v, n in zip(vectors, counts, strict=True)]
    theirs = {
        "mean": flower_rules.aggregate(weighted),
        "median": flower_rules.aggregate_median(weighted),
        "trimmed_mean": flower_rules.aggregate_trimmed_avg(weighted, 0.2),
        "krum": flower_rules.aggregate_krum(weighted, 1, 0),
        # Flower weighs those that it keeps by sample count, and we do not.
        "multi_krum": flower_rules.aggregate_krum([([v], 1) for v in vectors], 1, clients - 1),
    }
    for name, [expected] in theirs.items():
        np.testing.assert_allclose(combined(RULES[name], vectors, counts), expected, atol=1e-5)


def test_crf_on_the_worked_case():
    aggregator = rule("crf", SPECIFIED)
    combined(aggregator, [(1, 0), (1, 0.2), (0.8, -0.2), (-0.5, 0.5)], [10, 20, 30, 40])
    expected = {
        "score": [0.952018, 0.952233, 0.923641, 0.003639],
        "reliability": [0.956252, 0.955776, 0.928939, 0.001826],
        "weight": [0.168892, 0.337615, 0.492203, 0.001290],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(aggregator.notes[name], values, atol=1e-6)


def test_crf_without_coupling_has_a_closed_form():
    combined(aggregator := rule("crf", "coupling=0"), *cohort(1))
    score = aggregator.notes["score"]
    np.testing.assert_allclose(aggregator.notes["reliability"], (score + score**2) / 2)


def test_crf_with_one_client_or_one_level_is_the_mean():
    vectors, counts = cohort(2)
    np.testing.assert_allclose(combined(RULES["crf"], vectors[:1]), vectors[0])
    for labels in ("[1,1,1]", "[0,0]"):
        result = combined(rule("crf", f"labels={labels}"), vectors, counts)
        np.testing.assert_allclose(result, np.average(vectors, 0, counts), atol=1e-6)


@given(SEEDS, st.sampled_from([1e-3, 7.0]))
def test_crf_weights_follow_a_permutation_and_ignore_scale(seed, scale):
    (vectors, counts), aggregator = cohort(seed), RULES["crf"]
    order = np.random.default_rng(seed).permutation(len(counts))
    combined(aggregator, vectors, counts)
    weights = aggregator.notes["weight"]
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    combined(aggregator, scale * vectors[order], counts[order])
    np.testing.assert_allclose(aggregator.notes["weight"], weights[order], atol=1e-5)


def test_sparse_crf_with_every_neighbour_is_dense_and_with_few_is_not(monkeypatch):
    vectors, counts = cohort(3, size=2000)
    dense = combined(RULES["crf"], vectors, counts)
    assert np.array_equal(combined(rule("crf", "neighbours=6"), vectors, counts), dense)
    assert not np.array_equal(combined(rule("crf", "neighbours=1"), vectors, counts), dense)
    monkeypatch.setattr(crf, "SKETCH", 4)  # kept edges must still get their exact cosines
    np.testing.assert_allclose(combined(rule("crf", "neighbours=6"), vectors, counts), dense)


def test_crf_takes_far_less_memory_than_the_updates():
    vectors = list(np.random.default_rng(0).random((40, 500_000), np.float32))
    tracemalloc.start()
    RULES["crf"].combine(vectors, np.full(40, 1 / 40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 40 * vectors[0].nbytes


@pytest.mark.parametrize(("name", "expected"), [("krum", 20), ("median", 30), ("multi_krum", 25)])
def test_buffers_follow_the_rule_and_a_poisoned_variate_is_caught_alone(name, expected):
    columns = {
        "update": [0, 1, 2, 4, 100],
        "variate": [1e6, 1, 1, 1, 1],
        "buffers": [10, 20, 30, 40, 50],
    }
    replies = [
        Reply(
            n,
            {k: np.float32([v[n]]) for k, v in columns.items()} | {"undrift.loss": np.array(1.0)},
            0.2,
            0.1,
        )
        for n in range(5)
    ]
    pooled, _ = pool(RULES[name], replies, {"update": Role.UPDATE, "variate": Role.VARIATE})
    assert (pooled["buffers"], pooled["variate"], pooled.population_share) == (expected, 1, 0.5)


def optimiser(name, *settings):
    return compose([f"server_opt={name}", *(f"server_opt.{s}" for s in settings)]).server_opt


@pytest.mark.parametrize("name", ["adam", "yogi"])
def test_first_adaptive_step_has_a_closed_form(name):
    update = np.array([0.5, -0.002, 0])
    expected = 0.01 * 0.1 * update / (0.1 * np.abs(update) + 1e-3)
    np.testing.assert_allclose(server_step(optimiser(name), {}, update), expected)


def test_second_step_of_adam_by_hand():
    server_step(optimiser("adam"), moments := {}, np.array([1.0]))
    expected = 0.01 * (0.09 + 0.2) / (np.sqrt(0.0099 + 0.04) + 1e-3)
    assert server_step(optimiser("adam"), moments, np.array([2.0])) == pytest.approx(expected)


def test_server_momentum_of_zero_is_fedavg():
    plain = Toy("", UNEQUAL, two_layers()).run(3)
    assert np.array_equal(
        Toy("server_opt=momentum server_opt.beta=0", UNEQUAL, two_layers()).run(3), plain
    )


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("momentum", flower.FedAvgM, {"server_momentum": 0.9}),
        ("yogi", flower.FedYogi, {"eta": 0.01, "tau": 1e-3}),
        ("adagrad", flower.FedAdagrad, {"eta": 0.01, "tau": 1e-3}),
    ],
)
def test_server_optimisers_agree_with_flowers(name, theirs, options):
    weights, moments = np.zeros(12), {}
    strategy = theirs(initial_parameters=ndarrays_to_parameters([weights]), **options)
    for server_round, update in enumerate(cohort(4)[0].astype(float), start=1):
        reply = SimpleNamespace(
            parameters=ndarrays_to_parameters([weights + update]), num_examples=1
        )
        parameters, _ = strategy.aggregate_fit(server_round, [(None, reply)], [])
        weights = weights + server_step(optimiser(name), moments, update)
        np.testing.assert_allclose(weights, parameters_to_ndarrays(parameters)[0], atol=1e-5)
