"""SCAFFOLD's safeguard: when it withdraws a correction, and what then still holds."""

import numpy as np
import pytest
import torch
from helpers import Toy, metrics_of, quadratic, run_on, summary_of
from hypothesis import given, settings
from hypothesis import strategies as st

from task.data.examples import Examples

STEPS = "local.lr=0.1 local.epochs=null local.steps=10"
HILL = Examples(np.full((1, 1), 2**0.5, np.float32), np.zeros(1, np.float32))
WILD = (
    "strategy=scaffold model=mlp model.hidden=16 partition=classes clients=5 local.steps=20 "
    "local.batch_size=4 local.lr=1.5 eval_every=9"
)


def hill_or_bowl(outputs, labels):
    """A label of 0 turns the squared error over, so that steps amplify whatever pushes them."""
    return (torch.where(labels == 0, -0.5, 0.5) * (outputs.squeeze(1) - labels) ** 2).mean()


@pytest.mark.parametrize("strategy", ["scaffold", "scaffold_prox strategy.mu=0"])
@pytest.mark.parametrize("safeguard", [True, False])
def test_an_amplified_correction_is_withdrawn(strategy, safeguard, caplog):
    given = f"{STEPS} strategy={strategy} strategy.safeguard={safeguard}"
    toy = Toy(given, [HILL, quadratic(1, 1)], loss=hill_or_bowl)
    settled, grown = 1 - 0.9**10, 1.2**10 - 1
    x = push = settled / 2  # after round 1, in which the client on the hill stays at its top
    hill = x * grown + (0 if safeguard else push * grown / 2)
    bowl = (1 - push - x) * settled
    assert toy.run(2) == pytest.approx([x + (hill + bowl) / 2], rel=1e-5)
    assert toy.variate(0) == pytest.approx([-hill + (0 if safeguard else push)], rel=1e-5)
    assert toy.strategy.state["variate"] == pytest.approx((toy.variate(0) + toy.variate(1)) / 2)
    assert toy.strategy.notes == ({"uncorrected_share": 0.5} if safeguard else {})


@pytest.mark.parametrize("strategy", ["scaffold", "scaffold_prox strategy.mu=0"])
def test_the_correction_is_then_halved_and_comes_back(strategy):
    toy = Toy(f"{STEPS} strategy={strategy}", [HILL, quadratic(1, 1)], loss=hill_or_bowl)
    x, own, server = toy.run(2), toy.variate(1), toy.strategy.state["variate"]
    toy.clients[0] = quadratic(1, 2)  # from here on nothing is amplified
    toy.run()
    offset = (server - own) / 2
    assert toy.variate(1) == pytest.approx((x + offset - 1) * (1 - 0.9**10) - offset, rel=1e-4)
    assert toy.strategy.notes == {"correction_strength": 0.5}
    toy.run()
    assert toy.strategy.notes == {"correction_strength": 0.55}
    assert toy.run(30) == pytest.approx([1.5], abs=1e-5)
    assert not toy.strategy.notes


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.floats(0.01, 9), st.floats(-5, 5)), min_size=2, max_size=3),
    st.sampled_from(["local.steps=1", "local.steps=7", "local.steps=7 local.momentum=0.9"]),
)
def test_on_convex_losses_it_changes_no_bit(bowls, steps):
    clients = [quadratic(*bowl) for bowl in bowls]
    guarded, plain = (
        Toy(f"strategy=scaffold strategy.safeguard={flag} local.lr=0.1 {steps}", clients).run(4)
        for flag in (True, False)
    )
    assert guarded.tobytes() == plain.tobytes()


def withdrawals(folder):
    return [line.get("uncorrected_share", 0) for line in metrics_of(folder)]


def test_a_run_says_so_once_and_resumes_to_the_same_weights(cli):
    status, printed = cli("run", *WILD.split(), "rounds=5", "out=whole")
    assert (status, printed.count("strategy.safeguard")) == (0, 1)
    assert any(withdrawals("whole")[:3])
    run_on(f"{WILD} rounds=3 out=r")
    assert run_on("resume=r rounds=5")["weights_sha256"] == summary_of("whole")["weights_sha256"]
    assert withdrawals("r") == withdrawals("whole")


@pytest.mark.parametrize(
    "part",
    ["privacy.secure_aggregation=true", "aggregator=median", "codec=quantize", "engine=batched"],
)
def test_the_server_hears_of_it_through_each_part(part):
    run_on(f"{WILD} rounds=4 {part} out=r")
    first, *later = withdrawals("r")
    assert (first, 0.1 < max(later) < 1.01) == (0, True)
