"""What noisy releases cost in epsilon, and how much noise a target needs."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from conf.errors import BadInputError
from conf.schema.privacy import LEAST_NOISE, MOST_NOISE

# Past these the distribution of the privacy loss is too wide to hold, and Rényi's bound serves.
LEAST_EXACT_NOISE, MOST_EXACT_VARIANCE, MOST_EXACT_TIMES = 0.3, 300.0, 2_000_000
MOST_POINTS = 20_000
ROUNDING = 2e-15
"""The most by which float64 moves delta for each release. The library raises a Fourier transform
to the power of their number, which multiplies its rounding error by that number."""
NOISE_GRID = 1.002
"""Derived noise is a power of this, so that every machine finds the same."""


class Releases(NamedTuple):
    """Sums with Gaussian noise, into each of which a unit enters with the chance `rate`."""

    rate: float
    noise: float
    """In units of the most that one unit can add."""
    times: int


def epsilon_of(releases: Iterable[Releases], delta: float, is_replaced: bool = False) -> float:
    """Return epsilon between a unit's presence and its absence, or else its replacement."""
    totals = Counter[tuple[float, float]]()
    for rate, noise, times in releases:
        totals[rate, noise] += times
    merged = tuple(Releases(*kind, times) for kind, times in sorted(totals.items()) if times)
    return _epsilon(merged, delta, is_replaced) if merged else 0.0


@functools.lru_cache(maxsize=1024)
def noise_for(
    epsilon: float, delta: float, rate: float, times: int, beside: tuple[Releases, ...] = ()
) -> float:
    """Return the least noise at which these releases, and those `beside` them, cost `epsilon`."""
    from scipy.optimize import brentq  # slow to import

    def excess(power: float) -> float:
        spent = epsilon_of([Releases(rate, NOISE_GRID**power, times), *beside], delta)
        return math.log(max(spent, epsilon / 1e3) / epsilon)

    least, most = (math.log(noise, NOISE_GRID) for noise in (LEAST_NOISE, MOST_NOISE))
    # Bracketed from a close guess, since small noise is slow to account for.
    guess = max(1.0, 3.5 * rate * math.sqrt(times) / epsilon)
    low = high = math.log(guess, NOISE_GRID)
    stride = math.log(1.3, NOISE_GRID)
    while excess(high) > 0:
        low, high = high, high + stride
        if high > most:
            raise BadInputError(f"no noise reaches privacy.epsilon={epsilon:g}; raise it")
    while excess(low) <= 0:
        low, high = low - stride, low
        if low < least:
            return float(NOISE_GRID ** math.ceil(high))
    power = math.ceil(brentq(excess, low, high, xtol=0.5))
    while excess(power) > 0:
        power += 1
    return float(NOISE_GRID**power)


@functools.lru_cache(maxsize=4096)
def _epsilon(releases: tuple[Releases, ...], delta: float, is_replaced: bool) -> float:
    """Both accountants give upper bounds."""
    variance = sum(times * _deviation(rate, noise) ** 2 for rate, noise, times in releases)
    rounding = ROUNDING * sum(each.times for each in releases)
    if (
        variance < MOST_EXACT_VARIANCE
        and rounding < delta / 2
        and all(r.noise >= LEAST_EXACT_NOISE and r.times <= MOST_EXACT_TIMES for r in releases)
    ):
        spacing = max(
            min(0.02, *(_deviation(rate, noise) / 8 for rate, noise, _ in releases)),
            *(_width(rate, noise) / MOST_POINTS for rate, noise, _ in releases),
            1e-7,
        )
        first, *rest = (_losses(each, spacing, is_replaced) for each in releases)
        for losses in rest:
            first = first.compose(losses)
        if math.isfinite(found := float(first.get_epsilon_for_delta(delta - rounding))):
            return found
    if is_replaced:  # which moves a sum twice as far; no credit is taken for sampling
        releases = tuple(Releases(1.0, noise / 2, times) for _, noise, times in releases)
    from dp_accounting.rdp import compute_epsilon

    each = [(_divergences(rate, noise), times) for rate, noise, times in releases]
    total = sum(divergences * times for (_, divergences), times in each)
    return float(compute_epsilon(each[0][0][0], total, delta)[0])


def _deviation(rate: float, noise: float) -> float:
    """Roughly, that of one release's privacy loss."""
    return min(rate * math.sqrt(math.expm1(min(noise**-2, 100))), 1 / noise)


def _width(rate: float, noise: float) -> float:
    """Roughly, the largest privacy loss that one release is likely ever to have."""
    return math.log1p(rate * math.expm1((10 * noise + 0.5) / noise**2))


def _losses(releases: Releases, spacing: float, is_replaced: bool) -> Any:
    one = _one_release(releases.rate, releases.noise, spacing, is_replaced)
    return one.self_compose(releases.times) if releases.times > 1 else one


@functools.lru_cache(maxsize=256)
def _one_release(rate: float, noise: float, spacing: float, is_replaced: bool) -> Any:
    from dp_accounting import NeighboringRelation  # slow to import
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    relation = NeighboringRelation["REPLACE_ONE" if is_replaced else "ADD_OR_REMOVE_ONE"]
    return from_gaussian_mechanism(
        noise,
        sampling_prob=rate,
        value_discretization_interval=spacing,
        neighboring_relation=relation,
    )


@functools.lru_cache(maxsize=256)
def _divergences(rate: float, noise: float) -> tuple[Any, Any]:
    """Return Rényi orders and divergences, which add up over releases."""
    import dp_accounting

    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of orders that it skips
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    )
    return accountant.orders, accountant.rdp
