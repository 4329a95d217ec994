"""Each term of the personalised strategies' formulas, by hand, on a model of two weights.

Clients differ in size, one is absent, one is empty, and no factor is 0 or 1: a term that is
dropped, or a share of the wrong kind, changes the answer.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Toy, quadratic
from scipy.special import softmax
from torch import nn

from strategies import fedhb_niw
from strategies.base.replies import Reply
from strategies.families.kmeans import kmeans
from strategies.fedamp import attention
from task.data.examples import Examples
from task.training.trainer import Turn

START = np.array([0.5, -0.25])
OPTIMA = np.array([(1.0, 0), (0, 2), (-3, 1), (2, 3)])
PRISM = "strategy=fedprism strategy.routing=false strategy.gamma=0"


def towards(optimum, copies=1):
    """Two rows for each copy, on which the loss is |w - optimum|² / 2."""
    inputs = np.tile(np.sqrt(2) * np.eye(2), (copies, 1))
    return Examples(np.float32(inputs), np.float32(inputs @ optimum))


def build(classes, draw):
    torch.manual_seed(draw)
    return nn.Linear(2, classes or 1, bias=False)


def toy(settings, optima=OPTIMA, model=None):
    """A plain step takes a client half way to its optimum. Client i has 2 (i + 1) rows."""
    if model is None:
        model = build(None, 0)
        model.weight.data[:] = torch.tensor(START)
    clients = [*(towards(a, n + 1) for n, a in enumerate(optima)), towards(START, 0)]
    common = "local.lr=0.5 local.steps=1 personal.epochs=1"
    return Toy(f"{common} {settings}", clients, model, build=build)


def newcomer(federation, optimum):
    federation.clients.append(towards(optimum))
    return federation.predictor(len(federation.clients) - 1)


def sent(federation, section="update"):
    return np.array([reply[section] for reply in federation.strategy.coordinator.accepted])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_close(first, second):
    np.testing.assert_allclose(first, second, rtol=2e-6, atol=2e-6, equal_nan=False)


def test_a_round_of_fedprism():
    settings = "strategy.clusters=3 strategy.tau=0.5 strategy.alpha=0.25 fraction=0.75"
    federation = toy(f"{PRISM} {settings}")
    strategy, models = federation.strategy, np.array([(1.0, 2), (-2, 0), (3, -1)])
    cohort, state = strategy.cohort(1), strategy.state
    state |= {"models": np.float32(models), "centres": np.float32([(2, 0), (0, 3), (-1, 0)])}
    state[f"prototype {cohort[0]}"] = np.float32([0.8, 0.6])  # cosines 0.8, 0.6 and -0.8
    state[f"prototype {cohort[1]}"] = np.float32([-0.6, 0.8])  # -0.6, 0.8 and 0.6
    high, low = softmax([0.8 / 0.5, 0.6 / 0.5])
    pi = np.array([(high, low, 0), (0, high, low), (1 / 3, 1 / 3, 1 / 3)])
    trained = (0.25 * START + 0.75 * pi @ models + OPTIMA[cohort]) / 2

    assert_close(federation.run(), trained.mean(0))
    assert_close(state["models"], pi.T @ trained / pi.sum(0)[:, None])
    assert_close([state[f"prototype {client}"] for client in cohort], unit(trained - START))
    nearest = (unit(trained - START) @ unit(state["centres"]).T).argmax(1)
    assert list(strategy.notes["clusters"].values()) == nearest.tolist()


@pytest.mark.parametrize(("count", "expected"), [(2, [1 / 3] * 3), (3, [0, 0, 1])])
def test_fedprism_clusters_once_it_has_a_prototype_for_each_cluster(count, expected):
    federation = toy(f"{PRISM} strategy.clusters=3 strategy.top=1 fraction={count / 4}")
    federation.run()
    for client in federation.strategy.cohort(1):
        assert_close(sorted(federation.strategy.assignment(client)), expected)


@pytest.mark.parametrize(("alpha", "expected"), [(0.02, [0.07, 0]), (0.98, [1, 0.93])])
def test_adaptive_alpha_moves_to_the_better_part_and_stays_between_0_and_1(alpha, expected):
    settings = f"{PRISM} strategy.clusters=1 strategy.adaptive_alpha=true strategy.alpha={alpha}"
    federation = toy(settings, optima := np.array([START, OPTIMA[1]]))
    federation.strategy.state["models"][:] = OPTIMA[1]
    backbone = alpha * START + (1 - alpha) * OPTIMA[1]
    assert_close(federation.run(), (backbone + optima.mean(0)) / 2)
    assert_close([federation.state(client)["alpha"] for client in (0, 1)], expected)


@pytest.mark.parametrize(("claimed", "expected"), [(7.0, START), (-7.0, OPTIMA[1])])
def test_fedprisms_server_clips_a_claimed_alpha(claimed, expected):
    strategy = toy(f"{PRISM} strategy.clusters=1").strategy
    strategy.state["models"][:] = OPTIMA[1]
    reply = Reply(0, {"update": np.zeros(2), "alpha": np.array(claimed)}, 1, 0.25)
    assert_close(START + strategy.aggregate([reply]), expected)
    assert np.isfinite(strategy.state["prototype 0"]).all()  # of a client that did not move, too


def test_only_with_routing_does_a_newcomer_train_a_specialist():
    routed = newcomer(toy("strategy=fedprism strategy.temperature=3"), OPTIMA[3])
    assert_close([model.trainable for model in routed.models], [(START + OPTIMA[3]) / 2, START])
    assert (routed.temperature, routed.mixes_logits) == (3, False)
    assert newcomer(toy("strategy=fedprism strategy.mix=logits"), OPTIMA[3]).mixes_logits
    assert_close([model.trainable for model in newcomer(toy(PRISM), OPTIMA[3]).models], [START])


def test_kmeans_goes_on_until_no_point_changes_cluster():
    # The centres pass through (0, 4.25) and (1, 7).
    points, last = np.float32([[0], [1], [2], [3], [11]]), np.float32([[0], [1]])
    assert kmeans(points, 2, np.random.default_rng(0), last).ravel().tolist() == [1.5, 11]


@pytest.mark.parametrize(("clients", "clusters"), [(1, 1), (4, 2), (5, 5), (12, 5)])
def test_the_default_number_of_clusters_counts_clients_with_data(clients, clusters):
    assert len(toy(PRISM, [START] * clients).strategy.state["models"]) == clusters


def test_a_diverged_cluster_is_never_the_best():
    federation = toy("strategy=ifca")
    federation.strategy.state["models"][:] = [(np.nan, np.nan), START]
    assert_close(federation.predictor(0).models[0].trainable, START)


def test_fedclust_links_everyone_by_average_distance_and_then_samples():
    clients = [quadratic(1, place) for place in (0, 4, 10, 18, 30)]
    federation = Toy("strategy=fedclust strategy.clusters=2 fraction=0.4 local.lr=0.5", clients)
    federation.run()
    # Of the moves 0, 2, 5, 9 and 15, single and complete linkage would leave the last alone.
    strategy = federation.strategy
    assert_close(strategy.state["centres"], [[7 / 3], [12]])
    assert [strategy.download(2, client)["cluster"] for client in range(5)] == [0, 0, 0, 1, 1]
    assert len(strategy.cohort(2)) == 2


def test_a_latecomer_to_fedclust_repeats_the_first_round_and_joins_the_nearest_centre():
    settings = "strategy=fedclust strategy.clusters=2 local.steps=2 local.schedule=cosine rounds=4"
    federation = toy(settings, OPTIMA[[0, 3]])
    federation.run()
    for share, cluster in ((0.49, 0), (0.51, 1)):
        federation.clients[2] = towards((1 - share) * OPTIMA[0] + share * OPTIMA[3])
        late = federation.make_client(2)
        late.received, late.turn = federation.strategy.download(3, 2), Turn(0, 3, 2, work=0.5)
        assert late.choose() == cluster


@pytest.mark.parametrize("heard", [1, 2])
def test_fedclust_makes_no_more_clusters_than_it_heard_clients(heard):
    strategy = toy("strategy=fedclust strategy.clusters=3").strategy
    strategy.aggregate([Reply(n, {"update": OPTIMA[n]}, 1 / heard, 0.25) for n in range(heard)])
    assert_close(strategy.state["centres"], OPTIMA[:heard])


@pytest.mark.parametrize("name", ["local", "ifca", "fedclust"])
def test_without_a_global_model_the_servers_weights_stay(name):
    assert_close(toy(f"strategy={name}", OPTIMA[:1]).run(), START)


def test_a_round_of_fedamp_and_the_mix_that_follows():
    settings = "strategy.strength=0.3 strategy.attention=0.5 strategy.sigma=2 local.steps=2"
    federation = toy(f"strategy=fedamp {settings} fraction=0.75")
    cohort = federation.strategy.cohort(1)
    first = (START + OPTIMA[cohort]) / 2
    own, *others = models = first - 0.5 * (first - OPTIMA[cohort] + 0.3 / 0.5 * (first - START))
    assert_close(federation.run(), models.mean(0))
    pulls = [0.5 * np.exp(-np.square(w - own).sum() / 2) / 2 * (w - own) for w in others]
    assert_close(federation.strategy.download(2, cohort[0])["trainable"], own + sum(pulls))


def test_fedamps_default_sigma_is_the_median_squared_distance():
    assert_close(attention(np.array([2.0, 4, 18]), 1, None), np.exp([-0.5, -1, -4.5]) / 4)


def test_pfedme_moves_from_its_copy_to_the_proximal_point():
    settings = "strategy.strength=3 strategy.inner_steps=1 strategy.inner_lr=0.25 local.steps=2"
    federation = toy(f"strategy=pfedme {settings}")

    def proximal(copy):  # which one inner step of 1 / (1 + strength) reaches from anywhere
        return (OPTIMA + 3 * copy) / 4

    assert_close(newcomer(federation, OPTIMA[2]).models[0].trainable, proximal(START)[2])
    copy = START
    for _ in range(2):
        copy = copy - 0.5 * 3 * (copy - proximal(copy))
    assert_close(federation.run(), copy.mean(0))


@pytest.mark.parametrize(
    "name",
    ["local", "fedhb_niw strategy.keep=1", "fedhb_mixture strategy.clusters=1 strategy.variance=1"],
)
def test_a_client_that_has_never_trained_adapts_before_it_predicts(name):
    [model] = toy(f"strategy={name}").predictor(1).models
    assert_close(model.trainable, (START + OPTIMA[1]) / 2)


@pytest.mark.parametrize(
    "name",
    [
        "fedhb_mixture strategy.clusters=1 strategy.variance=0.125",
        "fedhb_niw strategy.keep=1 strategy.literal=true",
    ],
)
def test_fedhb_steps_implicitly_only_where_rate_times_pull_is_over_one(name):
    federation = toy(f"strategy={name} local.steps=2")
    if "niw" in name:
        federation.strategy.state["variance"][:] = (20 + 2 * 2 + 3) / 8
    federation.run()
    for optimum, rows, update in zip(OPTIMA, (2, 4, 6, 8), sent(federation), strict=True):
        model, pull = START, 8 / rows
        for _ in range(2):
            plain = model - 0.5 * (model - optimum)
            implicit = (plain + 0.5 * pull * START) / (1 + 0.5 * pull)
            model = implicit if rows == 2 else plain - 0.5 * pull * (model - START)
        assert_close(START + update, model)


def test_an_em_step_of_the_mixture():
    federation = toy("strategy=fedhb_mixture strategy.variance=2 fraction=0.75")
    strategy, prototypes = federation.strategy, np.array([(3.0, 2), (-1, 1)])
    strategy.state["models"][:], gate = prototypes, strategy.state["gate"]
    best = np.square(OPTIMA[strategy.cohort(1), None] - prototypes).sum(2).argmin(1)
    weights = federation.run()
    assert sent(federation, "cluster").tolist() == best.tolist() == [1, 1, 0]

    models = prototypes[best] + sent(federation)
    squares = np.square(models[:, None] - prototypes).sum(2)
    shares = softmax(-squares / (2 * 2), axis=1)
    expected = shares.T @ models / (2 * 3 / 4 + shares.sum(0)[:, None])
    assert_close(strategy.state["models"], expected)
    assert_close(weights, expected[1])  # which explains most of the cohort
    assert_close(strategy.state["gate"], gate + sent(federation, "gate_update").mean(0))
    assert list(strategy.notes["clusters"].values()) == shares.argmax(1).tolist()
    assert_close(strategy.notes["prototype_spread"], squares.min(1).mean())


def test_a_prototype_with_under_a_thousandth_of_a_client_is_kept():
    strategy = toy("strategy=fedhb_mixture strategy.clusters=3 strategy.variance=0.5").strategy
    before = np.float32([(0, 0), (np.sqrt(-np.log(0.0011)), 0), (0, np.sqrt(-np.log(0.0009)))])
    strategy.state["models"][:] = before
    sizes = {name: strategy.size(name) for name in ("update", "gate_update", "gate_buffers")}
    sections = {name: np.zeros(size) for name, size in sizes.items()} | {"cluster": np.array(0.0)}
    strategy.aggregate([Reply(0, sections, 1, 0.25)])
    assert_close(strategy.state["models"], [(0, 0), (0, 0), before[2]])


def test_prototypes_start_apart_by_a_hundredth_of_each_tensors_deviation():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 900, bias=False), nn.Linear(900, 1, bias=False))
    strategy = toy("strategy=fedhb_mixture", model=model).strategy
    noises = np.split(strategy.state["models"] - strategy.weights.trainable, [1800], axis=1)
    for noise, layer in zip(noises, model, strict=True):
        expected = 0.01 * layer.weight.std().item()
        assert np.sqrt(np.square(noise).mean(1)) == pytest.approx([expected] * 2, rel=0.1)


@pytest.mark.parametrize(("literal", "scale"), [("true", 1), ("false", 1 / 2)])
def test_niws_pull(literal, scale):
    settings = (
        f"strategy=fedhb_niw strategy.keep=0.8 strategy.strength=3 strategy.literal={literal}"
    )
    variance = (20 + 2 + 2) / (4 + 2 + 2)
    precision = toy(settings).strategy.instructions(1)["precision"]
    assert_close(precision, 3 * scale * 0.8 * (24 + 2 + 1) / variance)


def test_niw_weighs_clients_equally_and_predicts_with_their_mean():
    federation = toy("strategy=fedhb_niw strategy.keep=1 strategy.strength=0")
    federation.run()
    [model] = federation.strategy.predictor().models
    assert_close(model.trainable, (START + OPTIMA.mean(0)) / 2)


def test_niws_variance_with_two_of_many_clients():
    # Only with thousands of clients does the spike's width show in float32.
    strategy = Toy("strategy=fedhb_niw strategy.keep=0.8", [quadratic(1, 0, 2)] * 2000).strategy
    models = np.array([[0.01], [0.04]])
    step = strategy.aggregate(
        [Reply(n, {"update": m}, 0.5, 1 / 2000) for n, m in enumerate(models)]
    )
    assert_close(step, mean := 0.8 * 0.025)
    bracket = 1 + 2000 * 1e-8 + 2000 * np.mean(0.8 * (models - mean) ** 2 + 0.2 * mean**2)
    assert_close(strategy.state["variance"], (4000 + 1 + 2) / (2000 + 1 + 2) * bracket)


def test_niws_gradient_is_taken_at_the_weights_that_dropout_left():
    model = nn.Linear(40, 1, bias=False)
    nn.init.ones_(model.weight)
    row = Examples(np.ones((1, 40), np.float32), np.zeros(1, np.float32))
    federation = Toy("strategy=fedhb_niw strategy.keep=0.5", [row], model)
    federation.run()
    kept = (update := sent(federation)[0]) != 0
    assert 0 < kept.sum() < 40
    assert_close(update[kept], -0.1 * kept.sum())  # the output is the count of kept weights


def test_a_student_t_draw(monkeypatch):
    fixed = SimpleNamespace(normal=lambda size: np.array([3.0, -1]), chisquare=lambda df: 4 * df)
    monkeypatch.setattr(fedhb_niw, "stream", lambda *_: fixed)
    strategy = toy("strategy=fedhb_niw strategy.draws=1 strategy.literal=true").strategy
    count, freedom, variance = 20 + 1, 24 - 2 + 1, 24 / 8
    scale = np.sqrt((count + 1) * variance / (count * freedom))
    assert_close(strategy.predictor().models[0].trainable, START + scale * np.array([3, -1]) / 2)
