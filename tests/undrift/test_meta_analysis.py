import numpy as np
import pytest

from undrift.statistics.meta_analysis import from_sums, random_effects


def test_equally_precise_sites_give_the_t_interval_of_their_estimates():
    found = random_effects([1, 3, 5, np.nan, 9], [1, 1, 1, 1, 0])
    assert (found.count, found.mean, found.between, found.i_squared) == pytest.approx(
        (3, 3, 3, 0.75)
    )
    assert found.high == pytest.approx(3 + 4.302653 * 2 / 3**0.5)
    assert found.new_low == pytest.approx(3 - 12.706205 * (3 + 4 / 3) ** 0.5)
    assert found.p_value == pytest.approx(np.exp(-4))


def test_sites_that_agree_get_the_fixed_effect_and_two_say_nothing_of_a_third():
    found = random_effects([1, 1.5], [1, 2])
    assert (found.mean, found.between, found.i_squared) == pytest.approx((1.1, 0, 0))
    assert found.high == pytest.approx(1.1 + 12.706205 * 0.8**0.5)
    assert np.isnan(found.new_high)
    assert random_effects([1], [1]) is None


def test_the_variance_between_sites_is_statsmodels():
    from statsmodels.stats.meta_analysis import combine_effects

    values, errors = np.array([0.1, 0.9, -0.4, 0.5, 0.3]), np.array([0.1, 0.3, 0.2, 0.5, 0.15])
    oracle = combine_effects(values, errors**2, method_re="iterated", atol=1e-12)
    found = random_effects(values, errors)
    assert (found.mean, found.between) == pytest.approx((oracle.mean_effect_re, oracle.tau2))


@pytest.mark.parametrize("error", [0.5, 4])
def test_sums_give_what_equally_precise_estimates_do(error):
    found = from_sums(3, 1 + 3 + 5, 1 + 9 + 25, 3 * error**2)
    assert vars(found) == pytest.approx(vars(random_effects([1, 3, 5], [error] * 3)))
