"""FedAvg, FedProx and SCAFFOLD against closed forms, hand values and each other."""

import numpy as np
import pytest
import torch
from helpers import (
    Q2,
    UNEQUAL,
    Toy,
    flat,
    full_gradient,
    half_squared_error,
    quadratic,
    regression,
    two_layers,
)
from torch import nn

from task.data.examples import Examples


@pytest.mark.parametrize(
    ("settings", "fixed_point"),
    [
        ("strategy=fedavg", 0.6701330713),
        ("strategy=fedprox strategy.mu=1", 0.6729452055),
        ("strategy=scaffold strategy.option=1", 0.75),
        ("strategy=scaffold strategy.option=2", 0.75),
        ("strategy=scaffold strategy.option=1 local.momentum=0.9 local.lr=0.03", 0.75),
        ("strategy=scaffold strategy.option=2 local.momentum=0.9", 0.75),
        ("strategy=scaffold local.schedule=cosine local.schedule_floor=0.5", 0.75),
    ],
)
def test_fixed_point_on_two_quadratics(settings, fixed_point):
    assert Toy(f"local.steps=5 {settings}", Q2).run(40) == pytest.approx(fixed_point, abs=1e-6)


@pytest.mark.parametrize("option", [1, 2])
def test_scaffold_finds_the_weighted_optimum_under_sampling(option):
    h, a, n = np.array([1, 3, 2, 0.5]), np.array([0, 1, -2, 4]), np.array([2, 7, 3, 4])
    settings = f"strategy=scaffold strategy.option={option} fraction=0.5 local.steps=5"
    weights = Toy(settings, list(map(quadratic, h, a, n))).run(120)
    assert weights == pytest.approx((n * h * a).sum() / (n * h).sum(), abs=1e-5)


def test_one_full_batch_step_of_fedavg_is_gradient_descent():
    model = two_layers()
    pooled = Examples(
        *(np.concatenate(c) for c in zip(*((e.inputs, e.labels) for e in UNEQUAL), strict=True))
    )
    expected = flat(model) - 0.1 * full_gradient(model, pooled)
    weights = Toy("local.steps=1 local.batch_size=100", UNEQUAL, model).run()
    np.testing.assert_allclose(weights, expected, atol=1e-6)


def test_fedprox_without_mu_is_fedavg_bit_for_bit():
    fedavg = Toy("strategy=fedavg", UNEQUAL, two_layers()).run(3)
    assert np.array_equal(
        Toy("strategy=fedprox strategy.mu=0", UNEQUAL, two_layers()).run(3), fedavg
    )


def test_fedprox_with_one_step_is_fedavg():
    fedavg = Toy("local.steps=1", UNEQUAL, two_layers()).run(3)
    fedprox = Toy("local.steps=1 strategy=fedprox strategy.mu=2", UNEQUAL, two_layers()).run(3)
    np.testing.assert_allclose(fedprox, fedavg, atol=1e-6)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_fedprox_is_sgd_on_the_loss_plus_the_squared_distance(momentum):
    model, examples, mu = two_layers(), UNEQUAL[0], 0.7
    anchors = [parameter.detach().clone() for parameter in model.parameters()]
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum, weight_decay=0.01)
    for _ in range(4):
        optimiser.zero_grad()
        distance = sum(
            ((p - a) ** 2).sum() for p, a in zip(model.parameters(), anchors, strict=True)
        )
        output = model(torch.tensor(examples.inputs))
        (half_squared_error(output, torch.tensor(examples.labels)) + mu / 2 * distance).backward()
        optimiser.step()
    settings = f"strategy=fedprox strategy.mu={mu} local.steps=4 local.momentum={momentum}"
    weights = Toy(f"{settings} local.weight_decay=0.01", [examples], two_layers()).run()
    np.testing.assert_allclose(weights, flat(model), atol=1e-6)


@pytest.mark.parametrize("option", [1, 2])
def test_first_round_of_scaffold_is_fedavg(option):
    scaffold = Toy(f"strategy=scaffold strategy.option={option}", UNEQUAL, two_layers())
    assert not scaffold.strategy.state["variate"].any()
    assert np.array_equal(scaffold.run(), Toy("", UNEQUAL, two_layers()).run())


def test_two_rounds_of_scaffold_by_hand():
    # Round 1: client 0 stays at 0; client 1 goes to 0.3, 0.51. So c = (0, -2.55), mean -1.275.
    # Round 2, from 0.255: client 0 goes to 0.357, 0.4488; client 1 to 0.351, 0.4182.
    toy = Toy("strategy=scaffold local.steps=2", Q2)
    assert toy.run() == pytest.approx(0.255)
    assert toy.variate(1) == pytest.approx(-2.55)
    assert toy.run() == pytest.approx((0.4488 + 0.4182) / 2)


@pytest.mark.parametrize("settings", ["", "strategy.option=1", "local.momentum=0.9 local.clip=1"])
def test_server_variate_is_the_weighted_sum_of_all_clients(settings):
    toy = Toy(f"strategy=scaffold fraction=0.4 local.lr=0.02 {settings}", UNEQUAL, two_layers())
    for _ in range(10):
        toy.run()
        expected = np.average([toy.variate(n) for n in toy.rows], 0, list(toy.rows.values()))
        assert np.abs(expected).max() > 1e-2
        np.testing.assert_allclose(toy.strategy.state["variate"], expected, atol=1e-6)


@pytest.mark.parametrize(
    "settings", ["", "local.momentum=0.9", "local.accumulate=2", "strategy.option=1"]
)
def test_variate_is_a_constant_gradient_however_the_steps_fall(settings):
    clients = [
        quadratic(4, 0, rows=37),
        quadratic(9, 0, rows=5),
    ]  # inputs, so gradients, of 2 and 3
    toy = Toy(
        f"strategy=scaffold local.epochs=3 {settings}", clients, loss=lambda out, _: out.mean()
    )
    toy.run(2)
    assert [toy.variate(0).item(), toy.variate(1).item()] == pytest.approx([2, 3], rel=1e-5)


def test_option_one_is_the_gradient_at_the_global_model():
    expected = full_gradient(two_layers(), UNEQUAL[1])
    toy = Toy("strategy=scaffold strategy.option=1", UNEQUAL, two_layers())
    toy.run()
    np.testing.assert_allclose(toy.variate(1), expected, atol=1e-6)


def test_client_first_sampled_late_starts_from_a_zero_variate():
    clients = [quadratic(h, 0) for h in (1, 4, 9, 16)]  # constant gradients of 1 to 4
    toy = Toy("strategy=scaffold fraction=0.25", clients, loss=lambda out, _: out.mean())
    first = toy.run().item()
    while toy.strategy.cohort(toy.round + 1)[0] in toy.strategy.versions:
        first = toy.run().item()
    gradient, c = toy.strategy.cohort(toy.round + 1)[0] + 1, toy.strategy.state["variate"].item()
    assert c != 0
    assert toy.run() == pytest.approx(first - 0.1 * (gradient + c))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_scaffold_converges_with_clients_of_20_and_2000_examples(momentum):
    clients = [quadratic(1, 0, rows=20), quadratic(3, 1, rows=2000)]
    settings = f"strategy=scaffold local.batch_size=64 local.lr=0.02 local.momentum={momentum}"
    assert Toy(settings, clients).run(25) == pytest.approx(6000 / 6020, abs=2e-4)


def awkward_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.BatchNorm1d(3, momentum=1.0), *(nn.Linear(3, 3) for _ in range(3)), nn.Linear(3, 1)
    )
    model[1].requires_grad_(False)
    model[3].weight = model[2].weight
    model.unused = nn.Parameter(torch.ones(2))
    return model


@pytest.mark.parametrize("option", [1, 2])
def test_only_trainable_weights_have_variates_and_buffers_are_averaged(option):
    model, clients = awkward_model(), [regression(0, 4), regression(1, 12, shift=10)]
    frozen = model[1].weight.clone()
    toy = Toy(f"strategy=scaffold strategy.option={option} local.epochs=2", clients, model)
    toy.run(2)
    toy.trainer.layout.write(toy.strategy.weights)
    assert toy.strategy.state["variate"].shape == toy.variate(0).shape == (2 + 6 + 12 + 3 + 4,)
    assert torch.equal(model[1].weight, frozen)
    means = np.average([client.inputs.mean(0) for client in clients], 0, [4, 12])
    np.testing.assert_allclose(model[0].running_mean, means, atol=1e-5)
    assert torch.equal(model[0].num_batches_tracked, torch.tensor(4))  # not option 1's pass
