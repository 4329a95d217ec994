import own_strategies
import pytest

from conf.groups import choices
from conf.overrides import parse
from undrift import check_conformance

pytestmark = pytest.mark.filterwarnings("error:the strategy's weights equal")

BRIEF = {
    "fedbe": {"strategy.epochs": 2, "strategy.draws": 2},
    "fedpa": {"strategy.warmup": 2},
    "fedhb_niw": {"strategy.draws": 2, "personal.epochs": 1},
    "fedhb_mixture": {"personal.epochs": 1},
    "fednova": {"local.steps": None, "local.epochs": 1, "local.batch_size": 100},  # unequal steps
    "pfedme": {"strategy.inner_steps": 2},
}


QUICK = ("scaffold", "fedper")
"""One with state on both sides, and one with kept layers. The rest are in the slow suite."""


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in choices("strategy")
        if name != "newton"
    ],
)
def test_every_registered_strategy_conforms_with_batchnorm_frozen_and_tied_weights(name):
    assert (
        check_conformance(name, {"model._target_": "own_code.Awkward", **BRIEF.get(name, {})})
        is None
    )


@pytest.mark.slow
def test_newton_conforms():
    assert check_conformance("newton", {"model": "linear", "strategy.penalty": 1.0}) is None


MORE_PARTS = [
    ("ssf", "aggregator=median attack=lie attack.fraction=0.4 strategy.projector=orthogonal"),
    ("fedprox", "aggregator=krum server_opt=momentum strategy.schedule=adaptive"),
    ("fedprox", "aggregator=multi_krum codec=randk strategy.schedule=rising"),
    ("fednova", "aggregator=trimmed_mean server_opt=adagrad attack=label_flip strategy.mu=0.1"),
    ("fedavg", "aggregator=rfa server_opt=adam codec=quantize attack=sign_flip"),
    ("fedavg", "aggregator=geometric_median personal.finetune=true personal.new_clients=1"),
    ("scaffold", "privacy.secure_aggregation=true clients=4 rounds=4"),
    ("fedprism", "strategy.adaptive_alpha=true codec=quantize"),
]


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("scaffold", "aggregator=crf server_opt=yogi codec=quantize attack=gaussian"),
        ("fedavg", "privacy.noise=0.5 privacy.min_signal=0 codec=topk"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE_PARTS),
    ],
)
def test_every_part_conforms(strategy, settings):
    assert check_conformance(strategy, parse(settings.split())[0]) is None


def test_scaffold_conforms_with_option_one_momentum_and_stragglers():
    settings = {"strategy.option": 1, "local.momentum": 0.5, "faults.stragglers": 0.4}
    assert check_conformance("scaffold", settings) is None


def test_a_users_stateful_strategy_conforms_with_no_code_for_it():
    assert check_conformance(own_strategies.Smoothing, {"strategy.decay": 0.9}) is None


@pytest.mark.parametrize(
    ("strategy", "promise"),
    [(own_strategies.Forgetful, "a resumed run"), (own_strategies.Unseeded, "the same seed")],
)
def test_a_faulty_strategy_is_told_what_it_breaks(strategy, promise):
    with pytest.raises(AssertionError, match=promise):
        check_conformance(strategy)
