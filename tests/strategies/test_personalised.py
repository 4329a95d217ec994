"""The personalised strategies against reductions, closed forms and planted groups."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    Q2,
    UNEQUAL,
    Toy,
    flat,
    full_gradient,
    quadratic,
    regression,
    run_on,
    two_layers,
)
from torch import nn

from strategies.base.replies import Reply
from strategies.families.kmeans import kmeans
from strategies.fedamp import attention
from strategies.fedpa import precondition
from strategies.fedper import FedPer
from task.data.examples import Examples
from task.objectives.classes import Classes
from task.predictor import Predictor
from task.training.trainer import Trainer

EQUAL = [regression(seed, 20, shift=seed / 4) for seed in range(4)]
PRISM = "strategy=fedprism strategy.routing=false"
NIW = "strategy=fedhb_niw strategy.keep=1 strategy.learn_variance=false"


def build(classes, draw):
    torch.manual_seed(draw)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, classes or 1))


def toy(settings, clients=EQUAL, rounds=3):
    federation = Toy(f"local.lr=0.05 {settings}", clients, two_layers(), build=build)
    federation.run(rounds)
    return federation


def model_of(federation, client=None):
    if client is None:
        return federation.strategy.weights.trainable
    return federation.predictor(client).models[-1].trainable


def assert_close(first, second, tolerance=1e-5):
    np.testing.assert_allclose(first, second, atol=tolerance)


@pytest.mark.parametrize(
    "settings", ["strategy.clusters=2 strategy.alpha=1", "strategy.clusters=1"]
)
def test_fedprism_without_its_own_parts_is_unweighted_fedavg(settings):
    assert_close(model_of(toy(f"{PRISM} strategy.gamma=0 {settings}")), model_of(toy("")))


def test_fedprism_with_one_client_is_training_alone():
    prism = toy(f"{PRISM} strategy.clusters=1 strategy.gamma=0.3", EQUAL[:1])
    assert_close(model_of(prism, 0), model_of(toy("strategy=local", EQUAL[:1]), 0))


def test_fedprisms_specialist_is_the_local_baseline_and_changes_no_message():
    settings = "strategy=fedprism strategy.clusters=2 fraction=0.5"
    routed = toy(settings, rounds=5)
    assert np.array_equal(model_of(routed), model_of(toy(f"{settings} {PRISM}", rounds=5)))
    alone = toy("strategy=local fraction=0.5", rounds=5)
    for client in alone.strategy.versions:
        assert np.array_equal(routed.predictor(client).models[0].trainable, model_of(alone, client))


@pytest.mark.parametrize("top", [1, 2])
def test_fedprisms_assignments_sum_to_one_over_its_top_clusters(top):
    strategy = toy(f"{PRISM} strategy.clusters=3 strategy.top={top}").strategy
    assignments = np.array([strategy.assignment(client) for client in range(4)])
    assert_close(assignments.sum(1), 1)
    assert ((assignments > 0).sum(1) == top).all()


def test_adaptive_alpha_moves_by_a_twentieth():
    federation = toy(f"{PRISM} strategy.clusters=2 strategy.adaptive_alpha=true", rounds=1)
    assert federation.state(0)["alpha"] == pytest.approx(0.45)  # the two parts start out equal


def test_routing_mixes_probabilities_by_the_specialists_confidence():
    trainer = Trainer(nn.Linear(1, 3, bias=False), toy("", rounds=0).config.local, Classes("abc"))
    row = Examples(np.ones((1, 1), np.float32), np.zeros(1, int))

    def routed(specialist, backbone, temperature=1.0):
        models = [trainer.initial.with_floats(np.log(p)) for p in (specialist, backbone)]
        return np.exp(Predictor(models, temperature=temperature).outputs(trainer, row))[0]

    assert_close(routed([0.6, 0.3, 0.1], [0.1, 0.1, 0.8]), [0.4, 0.22, 0.38])
    assert_close(routed([0.6, 0.3, 0.1], [0.1, 0.1, 0.8], 1e-3), [0.6, 0.3, 0.1])
    assert routed([0.71, 0.29, 1e-9], [1e-9, 1, 1e-9]).argmax() == 0  # just over 1 / sqrt(2)


def test_mixed_logits_give_a_geometric_mean_and_are_stored():
    trainer = Trainer(nn.Linear(1, 3, bias=False), toy("", rounds=0).config.local, Classes("abc"))
    row = Examples(np.ones((1, 1), np.float32), np.zeros(1, int))
    chances = [0.5, 0.32, 0.18], [0.18, 0.5, 0.32]
    models = [trainer.initial.with_floats(np.log(p)) for p in chances]
    stored = Predictor(models, temperature=1.0, mixes_logits=True).sections()
    assert_close(np.exp(Predictor.from_sections(stored).outputs(trainer, row))[0], [0.3, 0.4, 0.24])


def test_kmeans_keeps_its_numbering_and_an_empty_centre():
    points, last = np.float32([[0], [1], [10], [11]]), np.float32([[9], [100], [2]])
    assert kmeans(points, 3, np.random.default_rng(0), last).ravel().tolist() == [10.5, 100, 0.5]


def test_ifca_with_one_cluster_is_fedavg():
    assert_close(
        model_of(toy("strategy=ifca strategy.clusters=1", UNEQUAL), 0), model_of(toy("", UNEQUAL))
    )


def test_fedclust_with_one_cluster_is_fedavg_after_its_warm_up():
    full = "local.batch_size=64 local.steps=2"
    clustered = toy(f"strategy=fedclust strategy.clusters=1 {full}", UNEQUAL, rounds=4)
    assert_close(model_of(clustered, 0), model_of(toy(full, UNEQUAL)))


def planted(group, seed):
    inputs = np.random.default_rng(seed).normal(size=(48, 3)).astype(np.float32)
    return Examples(inputs, (inputs.sum(1) > 0).astype(np.int64) ^ group)


def in_groups(settings):
    clients = [planted(client % 2, client) for client in range(8)]
    loss, common = nn.functional.cross_entropy, "strategy.clusters=2 local.lr=0.3 local.epochs=2"
    return Toy(
        f"{settings} {common}", clients, build(2, 0), loss, lambda k, draw: build(k or 2, draw)
    )


def groups_of(federation):
    clusters = list(federation.strategy.notes["clusters"].values())
    return [int(cluster != clusters[2]) for cluster in clusters]


@pytest.mark.parametrize("name", ["ifca", "fedclust", "fedprism", "fedhb_mixture"])
def test_planted_groups_are_recovered(name):
    federation = in_groups(f"strategy={name}")
    federation.run(6)
    assert groups_of(federation) == [0, 1] * 4
    federation.trainer.objective = Classes("ab")
    federation.clients.append(planted(1, 99))  # and a newcomer finds its own
    for client in (0, 1, 8):
        test = planted(int(client > 0), 50)
        outputs = federation.predictor(client).outputs(federation.trainer, test)
        assert np.mean(outputs.argmax(1) == test.labels) > 0.85


def test_fedprisms_assignment_follows_a_client_that_changes_group():
    federation = in_groups("strategy=fedprism")
    federation.run(5)
    federation.clients[0] = planted(1, 0)
    federation.run(4)
    assert groups_of(federation) == [1, 1, *[0, 1] * 3]


def test_fedamps_attention_by_hand_and_at_its_limits():
    assert_close(attention(np.array([2.0, 4.0]), 1, 2), np.exp([-1, -2]) / 2)
    assert_close(attention(np.zeros(4), 1, None), [0.125] * 4)
    federation = toy("strategy=fedamp strategy.sigma=1e-9")
    assert_close(federation.strategy.download(4, 1)["trainable"], model_of(federation, 1))


def test_fedamp_sends_the_mix_of_the_clients_models():
    federation = toy("strategy=fedamp strategy.attention=0.1", EQUAL[:2], rounds=2)
    own, other = model_of(federation, 0), model_of(federation, 1)
    share = 0.1 * np.exp(-np.square(own - other).sum())
    assert_close(federation.strategy.download(3, 0)["trainable"], own + share * (other - own))


def test_fedper_with_no_head_is_fedavg_and_with_no_body_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FedPer, "parameter_groups", {})
        headless = Toy("strategy=fedper local.lr=0.05", EQUAL, two_layers())
    assert np.array_equal(headless.run(3), model_of(toy("")))
    bodiless, alone = Toy("strategy=fedper", Q2), Toy("strategy=local", Q2)
    bodiless.run(3), alone.run(3)
    assert model_of(bodiless, 1) == model_of(alone, 1) == pytest.approx(1 - 0.7**3)


def test_fedbabus_head_never_moves_until_a_client_fine_tunes():
    federation = toy("strategy=fedbabu local.momentum=0.5 local.weight_decay=0.1")
    moved = model_of(federation) != flat(two_layers())
    assert moved.tolist() == [True] * 16 + [False] * 5
    assert (model_of(federation, 0) != flat(two_layers())).all()


def test_pfedme_finds_the_proximal_point():
    federation = Toy("strategy=pfedme strategy.inner_steps=100 strategy.beta=0.5", Q2[1:])
    own = 3 * 1 / (3 + 15)
    assert federation.run() == pytest.approx(0.5 * 0.1 * 15 * own)
    assert model_of(federation, 0) == pytest.approx(own)


@pytest.mark.parametrize(("count", "shrinkage"), [(4, 0.3), (1, 0.3), (4, 0.0)])
def test_fedpa_matches_a_dense_solve(count, shrinkage):
    start, *samples = np.random.default_rng(0).normal(size=(count + 1, 6))
    share, samples = 1 / (1 + (count - 1) * shrinkage), np.array(samples)
    covariance = share * np.eye(6) + (1 - share) * np.cov(samples.T, ddof=count > 1)
    expected = np.linalg.solve(covariance, samples.mean(0) - start)
    assert_close(precondition(samples, start, shrinkage), expected, 1e-12)


def test_fedpa_warms_up_as_fedavg_and_then_sends_the_mean_iterate():
    assert np.array_equal(model_of(toy("strategy=fedpa")), model_of(toy("")))
    federation = Toy("strategy=fedpa strategy.warmup=0", [quadratic(3, 1, rows=32)])
    assert federation.run() == pytest.approx((0.3 + 0.51) / 2 * 1.01 / (1 + 0.01 * 2 * 0.105**2))


def test_fedbe_without_distillation_is_fedavg():
    plain, none, some = (
        run_on(f"model=mlp clients=3 rounds=2 {settings} out=r{n}")["weights_sha256"]
        for n, settings in enumerate(["", "strategy=fedbe strategy.epochs=0", "strategy=fedbe"])
    )
    assert plain == none != some


def test_fedbes_student_moves_towards_the_ensemble():
    examples = regression(9, 50)
    examples = replace(examples, labels=np.zeros(50, int))
    clients = [planted(client % 2, client) for client in range(3)]
    settings = "strategy=fedbe strategy.draws=0 strategy.lr=0.5 strategy.epochs=60 local.lr=2"
    federation = Toy(
        settings,
        clients,
        build(2, 0),
        nn.functional.cross_entropy,
        server_examples=lambda _: examples,
    )
    federation.trainer.objective = Classes("ab")
    start = federation.strategy.weights
    student = start._replace(trainable=federation.run())
    own = [
        start.with_floats(start.trainable + r["update"])
        for r in federation.strategy.coordinator.accepted
    ]
    average = start.with_floats(np.mean([model.trainable for model in own], 0))

    def chances(model):
        return torch.tensor(federation.trainer.predict(model, examples)).softmax(1).numpy()

    ensemble = np.mean([chances(model) for model in (average, *own)], 0)
    assert (
        np.abs(chances(student) - ensemble).mean()
        < 0.6 * np.abs(chances(average) - ensemble).mean()
    )


def test_niw_with_a_frozen_variance_is_fedprox_and_with_no_pull_fedavg():
    rows, clients, size = 80, 4, 21
    variance = (rows + size + 2) / (clients + size + 2)
    mu = 5 / size * (rows + 2 * size + 3) / (20 * variance)
    assert_close(
        model_of(toy(f"{NIW} strategy.strength=5")),
        model_of(toy(f"strategy=fedprox strategy.mu={mu}")),
    )
    assert_close(model_of(toy(f"{NIW} strategy.strength=0")), model_of(toy("")))


def test_niw_takes_the_implicit_step_when_the_pull_is_stiff():
    pull = 20 * (1 + 2 + 3) / 1  # n = N = d = 1, so the variance is 1
    settings = f"{NIW} strategy.strength=20"
    assert Toy(settings, Q2[1:]).run() == pytest.approx(0.1 / (1 + 0.1 * pull) * 3)
    assert Toy(f"{settings} local.steps=50", Q2[1:]).run() == pytest.approx(3 / (3 + pull))


def test_niw_drops_whole_columns_without_rescaling():
    model = nn.Linear(40, 2, bias=False)
    rows = Examples(np.ones((1, 40), np.float32), np.zeros(1, np.float32))
    federation = Toy(
        "strategy=fedhb_niw strategy.keep=0.5", [rows], model, lambda out, _: out.sum()
    )
    federation.run()
    update = federation.strategy.coordinator.accepted[0]["update"].reshape(2, 40).round(5)
    assert {tuple(column) for column in update.T} == {(0, 0), (np.float32(-0.1),) * 2}


def test_niws_server_step_minimises_its_objective():
    federation = toy("strategy=fedhb_niw strategy.literal=true strategy.keep=0.9", rounds=0)
    updates = np.random.default_rng(0).normal(size=(4, 21))
    strategy, models = federation.strategy, torch.tensor(model_of(federation) + updates)
    step = strategy.aggregate([Reply(n, {"update": u}, 0.25, 0.25) for n, u in enumerate(updates)])
    mean = torch.tensor(model_of(federation) + step, requires_grad=True)
    variance = torch.tensor(strategy.state["variance"].astype(float), requires_grad=True)
    bracket = 1 + 4e-8 + mean**2 + (0.9 * (models - mean) ** 2 + 0.1 * mean**2).sum(0)
    objective = ((4 + 21 + 2) / 2 * variance.log() + (80 + 21 + 2) / (2 * variance) * bracket).sum()
    assert_close(torch.cat(torch.autograd.grad(objective, [mean, variance])), 0)


def test_student_t_draws_have_the_predictive_variance():
    federation = toy("strategy=fedhb_niw strategy.draws=100", rounds=1)
    draws = np.array([model.trainable for model in federation.strategy.predictor().models])
    expected = 81 / (80 * 83) * federation.strategy.state["variance"].mean() * 83 / 81
    assert np.square(draws - model_of(federation)).mean() == pytest.approx(expected, rel=0.1)


def test_a_mixture_of_one_is_fedprox_shrunk():
    mixture = toy("strategy=fedhb_mixture strategy.clusters=1", rounds=1)
    fedprox = toy(f"strategy=fedprox strategy.mu={1 / (0.1 * 20)}", rounds=1)
    assert_close(model_of(mixture), 4 / 4.1 * model_of(fedprox))


def test_the_mixtures_pull_is_the_gradient_of_its_log_sum_exp():
    federation = toy("strategy=fedhb_mixture strategy.start=mean local.batch_size=20", EQUAL[:3], 0)
    prototypes = federation.strategy.state["models"] = np.float32(
        flat(two_layers()) + 0.1 * np.random.default_rng(0).normal(size=(3, 21))
    )
    model, start = two_layers(), torch.tensor(prototypes.mean(0), requires_grad=True)
    nn.utils.vector_to_parameters(start.detach(), model.parameters())
    penalty = -((start - torch.tensor(prototypes)).square().sum(1) / -0.2).logsumexp(0) / 20
    expected = full_gradient(model, EQUAL[0]) + torch.autograd.grad(penalty, start)[0].numpy()
    federation.strategy.settings = federation.strategy.settings.model_copy(update={"clusters": 3})
    federation.strategy.state["gate"] = federation.trainer.with_classes(3).initial.floats()
    federation.run()
    assert_close(federation.strategy.coordinator.accepted[0]["update"], -0.05 * expected)


@pytest.mark.parametrize("scale", [0.3, 1e3])
def test_an_em_step_never_raises_its_objective_and_keeps_an_unused_prototype(scale):
    strategy = toy("strategy=fedhb_mixture strategy.clusters=3", rounds=0).strategy
    models = scale * np.random.default_rng(0).normal(size=(4, 21))
    strategy.state["models"][2] = 1e6
    gate = {"gate_update": np.zeros(strategy.size("gate_update")), "gate_buffers": np.zeros(0)}

    def objective():
        prototypes = torch.tensor(strategy.state["models"]).double()
        fit = (torch.cdist(torch.tensor(models), prototypes) ** 2 / -0.2).logsumexp(1).sum()
        return float(prototypes[:2].square().sum() / 2 - fit)

    for _ in range(4):
        before, start = objective(), strategy.state["models"][0].copy()
        sections = [{"update": model - start, "cluster": np.array(0.0), **gate} for model in models]
        strategy.aggregate([Reply(n, own, 0.25, 0.25) for n, own in enumerate(sections)])
        assert objective() <= before + 1e-6 * abs(before)
    assert (strategy.state["models"][2] == 1e6).all()


def test_the_gate_learns_which_inputs_belong_to_which_prototype():
    clients = [
        replace(e := planted(n % 2, n), inputs=e.inputs + np.float32([0, 0, 6 * (n % 2) - 3]))
        for n in range(4)
    ]
    clients = [
        replace(e, labels=(e.inputs[:, 0] > 0).astype(np.int64) ^ (n % 2))
        for n, e in enumerate(clients)
    ]
    settings = "strategy=fedhb_mixture local.lr=0.3 local.epochs=3"
    federation = Toy(
        settings, clients, build(2, 0), nn.functional.cross_entropy, lambda k, n: build(k or 2, n)
    )
    federation.run(8)
    federation.trainer.objective = Classes("ab")
    assert len(set(federation.strategy.notes["clusters"].values())) == 2
    for examples in clients:
        outputs = federation.strategy.predictor().outputs(federation.trainer, examples)
        assert np.mean(outputs.argmax(1) == examples.labels) > 0.85
