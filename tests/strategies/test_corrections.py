"""FedNova, FedProx's schedules, SCAFFOLD with a pull, and the subspace methods."""

import numpy as np
import pytest
import torch
from helpers import (
    Q2,
    UNEQUAL,
    Toy,
    flat,
    full_gradient,
    metrics_of,
    quadratic,
    regression,
    run_on,
    two_layers,
)
from hypothesis import given
from hypothesis import strategies as st

from strategies.base.replies import Reply
from strategies.families.projectors import Projector, SubspaceSettings

EQUAL = [regression(seed, 8, shift=seed / 2) for seed in range(4)]
KINDS = ["coordinate", "orthogonal"]


def after(rounds, settings, clients=UNEQUAL):
    return Toy(f"local.lr=0.05 {settings}", clients, two_layers()).run(rounds)


def assert_close(first, second):
    np.testing.assert_allclose(first, second, atol=2e-5)


def test_scaffold_prox_without_mu_is_scaffold():
    prox = after(5, "strategy=scaffold_prox strategy.mu=0 fraction=0.6")
    assert_close(prox, after(5, "strategy=scaffold fraction=0.6"))


def test_scaffold_prox_with_zero_variates_is_fedprox():
    prox = after(1, "strategy=scaffold_prox strategy.mu=2")
    assert_close(prox, after(1, "strategy=fedprox strategy.mu=2"))


def test_scaffold_prox_keeps_the_pull_out_of_its_variate():
    toy = Toy("strategy=scaffold_prox strategy.mu=2 local.steps=2", Q2)
    toy.run()
    assert toy.variate(1) == pytest.approx((-3 - 2.1) / 2)  # the gradients at 0 and 0.3


@pytest.mark.parametrize(
    "settings", ["strategy=scaffold_prox", "strategy=scaffold_prox local.momentum=0.5"]
)
def test_scaffold_prox_reaches_the_optimum(settings):
    assert Toy(f"{settings} strategy.mu=1 local.steps=5", Q2).run(45) == pytest.approx(
        0.75, abs=1e-6
    )


@pytest.mark.parametrize("name", ["scaffold", "ssf"])
def test_under_a_robust_rule_the_fixed_point_zeroes_the_rules_gradient(name):
    # The median gradient is that of the client whose optimum is 1, whatever happened early on.
    clients = [quadratic(1, -3), quadratic(3, 1), quadratic(2, 4)]
    toy = Toy(f"strategy={name} aggregator=median local.steps=5", clients)
    assert toy.run(40) == pytest.approx(1, abs=1e-4)


def test_fednova_with_equal_steps_is_fedavg():
    assert_close(after(3, "strategy=fednova local.steps=4"), after(3, "local.steps=4"))


@pytest.mark.parametrize(
    ("settings", "coefficient"),
    [
        ("", lambda k: k),
        ("local.momentum=0.9", lambda k: (k - 0.9 * (1 - 0.9**k) / 0.1) / 0.1),
        ("strategy.mu=1", lambda k: k),
    ],
)
def test_fednova_follows_the_mean_gradient_whatever_the_steps(settings, coefficient):
    clients = [quadratic(4, 0, rows=64), quadratic(9, 0, rows=16)]  # gradients 2 and 3
    toy = Toy(f"strategy=fednova {settings}", clients, loss=lambda out, _: out.mean())
    tau = 0.8 * coefficient(4) + 0.2 * coefficient(1)
    assert toy.run() == pytest.approx(-0.1 * tau * (0.8 * 2 + 0.2 * 3), rel=1e-5)


def test_adaptive_mu_rises_with_the_loss_and_falls_after_five_falls():
    strategy, seen = Toy("strategy=fedprox strategy.schedule=adaptive", Q2).strategy, []
    for loss in [5, 6, 7, 6, 5, 4, 3, 2, 1.9, 1.8, 1.7, 1.6, 1.5, 1.4, 1.3, 1.2, 1.1, 1]:
        strategy.aggregate([Reply(0, {"update": np.zeros(1), "loss": np.array(loss)}, 1, 1)])
        seen.append(strategy.instructions(1)["proximal_mu"])
    assert seen == pytest.approx([0, 0.1, *[0.2] * 5, *[0.1] * 5, *[0] * 6])


def test_rising_mu_spans_the_first_run_and_then_stays():
    run_on("strategy=fedprox strategy.schedule=rising strategy.mu=0.3 rounds=4 clients=2 out=r")
    run_on("resume=r rounds=5")
    assert [line["mu"] for line in metrics_of("r")] == pytest.approx([0, 0.1, 0.2, 0.3, 0.3])


@given(st.sampled_from(KINDS), st.sampled_from([0.07, 0.2, 1.0]), st.integers(1, 99))
def test_projectors_have_orthonormal_rows(kind, ratio, server_round):
    settings = SubspaceSettings(ratio=ratio, projector=kind, period=1)
    space = Projector(settings, [(2, 100), (2,), (3, 2, 5), ()], 0, server_round)
    assert space.size == 2 * round(100 * ratio) + 2 + 3 * max(1, round(10 * ratio)) + 1
    reduced = np.random.default_rng(server_round).normal(size=space.size).astype(np.float32)
    assert_close(space.down(space.up(reduced)), reduced)
    assert np.linalg.norm(space.up(reduced)) == pytest.approx(np.linalg.norm(reduced), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", ["fraction=0.6", "local.momentum=0.5 local.weight_decay=0.1"])
def test_ssf_in_the_whole_space_is_scaffold(kind, settings):
    ssf = after(6, f"strategy=ssf strategy.ratio=1 strategy.projector={kind} {settings}")
    assert_close(ssf, after(6, f"strategy=scaffold {settings}"))


@pytest.mark.parametrize("kind", KINDS)
def test_ssf_keeps_residuals_and_the_sum_of_variates(kind):
    settings = f"strategy.ratio=0.3 strategy.projector={kind} fraction=0.6 local.weight_decay=0.1"
    toy = Toy(f"strategy=ssf local.lr=0.02 {settings}", UNEQUAL, two_layers())

    def everything():
        state = toy.strategy.state["variate"]
        return np.array([toy.strategy.weights.trainable, state, *map(toy.variate, toy.rows)])

    for _ in range(8):
        before = everything()
        toy.run()
        space, (_, server, *clients) = toy.strategy.projector(toy.round), everything()
        for change in everything() - before:
            assert_close(space.up(space.down(change)), change)
        assert_close(server, np.average(clients, 0, list(toy.rows.values())))
        for client in toy.strategy.cohort(toy.round):  # rebuilt from the steps that it missed
            assert np.array_equal(toy.state(client)["model"], before[0])


def test_one_exact_step_of_ssf_is_projected_gradient_descent():
    toy = Toy("strategy=ssf strategy.ratio=0.5 strategy.projector=orthogonal", EQUAL, two_layers())
    model = two_layers()
    for _ in range(3):
        toy.trainer.layout.write(toy.strategy.weights)
        model.load_state_dict(toy.trainer.model.state_dict())
        gradient = np.mean([full_gradient(model, examples) for examples in EQUAL], 0)
        space = toy.strategy.projector(toy.round + 1)
        assert_close(toy.run(), flat(model) - 0.1 * space.up(space.down(gradient)))


@pytest.mark.parametrize("kind", KINDS)
def test_fedsub_is_ssf_without_the_residuals(kind):
    settings = f"local.lr=0.05 local.steps=3 strategy.ratio=0.5 strategy.projector={kind}"
    ssf = Toy(f"strategy=ssf {settings}", EQUAL, two_layers())
    for _ in range(5):
        ssf.run()
        space = ssf.strategy.projector(ssf.round)
        ssf.strategy.state["variate"] = space.up(space.down(ssf.strategy.state["variate"]))
        for client in ssf.rows:
            kept = {"variate": space.up(space.down(ssf.variate(client)))}
            ssf.store(client).save(ssf.round, ssf.state(client) | kept)
    assert_close(ssf.strategy.weights.trainable, after(5, f"strategy=fedsub {settings}", EQUAL))


def test_fedsub_is_ssf_in_a_fixed_subspace_and_scaffold_in_the_whole():
    fixed, whole = "local.steps=3 strategy.period=99", "local.steps=3 strategy.ratio=1"
    assert_close(
        after(5, f"strategy=fedsub {fixed}", EQUAL), after(5, f"strategy=ssf {fixed}", EQUAL)
    )
    scaffold = after(5, "strategy=scaffold local.steps=3", EQUAL)
    assert_close(after(5, f"strategy=fedsub {whole}", EQUAL), scaffold)
    assert_close(after(1, f"strategy=fedsub {whole}", EQUAL), after(1, "local.steps=3", EQUAL))


def test_fedsubs_duals_sum_to_zero():
    toy = Toy("strategy=fedsub strategy.ratio=0.5 local.steps=3", EQUAL, two_layers())
    toy.run(4)
    states, mean = [toy.state(client) for client in toy.rows], toy.strategy.state["step 4"]
    duals = np.array([state["dual"] - mean / state["reach"] for state in states])
    assert np.abs(duals).max() > 0.1
    assert_close(duals.sum(0), 0)


@pytest.mark.slow
def test_ssf_reaches_the_optimum_where_fedavg_and_fedsub_stall():
    clients = [regression(seed, 8, width=4, shift=seed / 2) for seed in range(3)]
    stacked = (
        np.concatenate(c) for c in zip(*((e.inputs, e.labels) for e in clients), strict=True)
    )
    optimum = np.linalg.lstsq(*stacked)[0]

    def gap(strategy):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1, bias=False)
        weights = Toy(f"strategy={strategy} local.steps=5", clients, model).run(100)
        return np.linalg.norm(weights - optimum)

    ssf = gap("ssf strategy.ratio=0.5")
    assert ssf < 0.1 * min(gap("fedsub strategy.ratio=0.5"), gap("fedavg"))


def test_ssf_saves_bytes_both_ways_and_learns():
    ssf, scaffold = (
        run_on(
            f"model=mlp clients=4 rounds=25 local.lr=0.2 eval_every=25 strategy={name} out={name}"
        )
        for name in ("ssf", "scaffold")
    )
    assert ssf["bytes_up"] < 0.3 * scaffold["bytes_up"]
    assert ssf["bytes_down"] < 0.3 * scaffold["bytes_down"]
    assert ssf["test_accuracy"] > 0.75
