import own_strategies
import pytest

from conf.overrides import choices
from undrift import check_conformance


@pytest.mark.parametrize("name", choices("strategy"))
def test_every_registered_strategy_conforms_with_batchnorm_frozen_and_tied_weights(name):
    assert check_conformance(name, {"model._target_": "own_code.Awkward"}) is None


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
