"""The intervals of `undrift choose` against closed forms, and its decisions on given scores."""

import math
import runpy

import numpy as np
import pytest
from helpers import REPOSITORY
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from conf.errors import RunFailedError
from task.data.blocks import BLOCKS, blocks_of
from undrift.statistics.gains import Gain
from undrift.statistics.jackknife import Pair, Scale, Scored
from undrift.studies.choose.calibration import miscalibrated, risks
from undrift.studies.choose.sequential import (
    ERROR_RATE,
    LOOKS,
    Outcome,
    SequentialComparison,
    spent_at,
)

FOLDED, FIXED = Scale(False, True, True), Scale(False, True, False)


def scored(*sites):
    """From each site's score on each row."""
    without = [[np.delete(s, np.s_[n::BLOCKS]).mean() for n in range(BLOCKS)] for s in sites]
    rows = np.array([*map(len, sites)])
    return Scored(np.array([s.mean() for s in sites]), np.array(without), rows)


def half(gain):
    return (gain.high - gain.low) / 2


def test_on_one_test_file_the_interval_is_the_paired_t_interval_however_often_it_is_rerun():
    first, second = np.arange(30) % 2 / 2 + 0.4, np.full(30, 0.5)
    expected = stats.t.ppf(0.975, 29) * math.hypot(stats.sem(first - second), 1 / 30)
    for splits in (5, 40):
        gain = Pair([scored(first)] * splits, [scored(second)] * splits, FIXED).overall(0.05)
        assert (gain.gain, half(gain)) == pytest.approx((0.15, expected), rel=0.03)


def test_five_folds_narrow_an_interval_and_repeating_them_does_not():
    first, second = scored(np.arange(300) % 7 / 7), scored(np.full(300, 0.4))
    fixed, five, forty = (
        half(Pair([first] * splits, [second] * splits, scale).overall(0.05))
        for splits, scale in ((5, FIXED), (5, FOLDED), (40, FOLDED))
    )
    assert forty == pytest.approx(five)
    assert five < fixed / math.sqrt(5)


def test_where_only_the_runs_vary_it_is_the_t_interval_over_runs():
    gaps = [0.02, 0.05, 0.01, 0.04, 0.06]
    runs = [[scored(np.full(30_000, 0.5 + gap * is_first)) for gap in gaps] for is_first in (1, 0)]
    gain = Pair(*runs, FIXED).overall(0.05)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (gain.low, gain.high) == pytest.approx(expected, abs=1e-5)


def test_a_small_site_is_uncertain_even_if_the_methods_agree_on_all_its_rows():
    same = [scored(np.ones(3), np.ones(300))] * 40
    small, large = (Pair(same, same, FOLDED).at(site, 0.05) for site in (0, 1))
    assert (small.verdict(0.01), large.verdict(0.01)) == ("undecided", "equivalent")


def test_a_lower_error_is_a_gain():
    low, high = ([scored(np.full(600, error))] * 5 for error in (2.0, 3.0))
    gain = Pair(low, high, Scale(True, False, True)).overall(0.05)
    assert (gain.gain, gain.verdict(0.03)) == (1, "better")


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.1, 3, "better"), (-3, -0.1, "worse"), (0.1, 0.9, "equivalent"), (-0.1, 3, "undecided")],
)
def test_verdicts(low, high, verdict):
    assert Gain((low + high) / 2, low, high).verdict(margin=1) == verdict


@given(st.lists(st.integers(0, 99), min_size=1, max_size=300))
def test_blocks_are_even_within_a_site_and_keep_a_group_whole(units):
    units = np.array(units)
    sites = units % 2
    blocks = blocks_of(sites, units, np.sin(np.arange(len(units))))
    assert len({*zip(units, blocks, strict=True)}) == len({*units})
    firsts = np.unique(units, return_index=True)[1]
    for site in (0, 1):
        assert np.ptp(np.bincount(blocks[firsts][sites[firsts] == site], minlength=BLOCKS)) <= 1


def test_any_number_of_looks_spends_no_more_than_the_error_rate():
    assert sum(map(spent_at, range(1, LOOKS[-1] + 1))) == pytest.approx(ERROR_RATE)


def tally(expected, rows=300, site=0):
    """Of a site where 40% have the event."""
    sums = {"counts": np.zeros((3, 2)), "calibration": rows * np.array([[1], [expected], [0.4]])}
    return {f"tally.{site}.{name}": each for name, each in sums.items()}


@pytest.mark.parametrize(
    ("expected", "rows", "off"),
    [(0.65, 300, [1]), (0.65, 10, []), (0.425, 10**6, []), (0.65, 0, [])],
)
def test_a_gap_in_risk_counts_if_it_is_large_and_beyond_chance(expected, rows, off):
    sites = risks([tally(0.3) | tally(expected, rows, 1), tally(0.5)])
    assert sites[0] == pytest.approx((600, 0.4, 0.4))
    assert miscalibrated(sites) == off


def raced(means, spread=0.0, noise=0.0, budget=LOOKS[-1], facts=None, risks=None):
    """`spread` is from row to row and `noise` from run to run. A mean of None always fails."""
    race = SequentialComparison([name for name in means if name != "alone"], ["alone"], FOLDED)
    while job := next((each for each in race.wanted() if each[1] < budget), None):
        name, split = job
        if means[name] is None:
            race.add(name, split, Outcome(None, {"failure": "it diverged"}))
            continue
        number = [*means].index(name)
        rows = np.random.default_rng(number).permutation(np.linspace(-spread, spread, 300))
        luck = noise * (-1) ** split * (number == 1)
        own = (facts or {}).get(name, {})
        race.add(
            name,
            split,
            Outcome(scored(means[name] + rows + luck), own, tally((risks or {}).get(name, 0.4))),
        )
    return race, race.finish()


def test_a_clear_winner_ends_the_race_at_the_first_look():
    _, end = raced({"fedavg": 0.7, "best": 0.9, "failing": None, "alone": 0.6}, spread=0.1)
    assert (end.winner, end.splits, end.unsettled, end.would_help) == ("best", 5, [], None)
    assert {n: g.gain for n, g in end.gains.items()} == pytest.approx({"fedavg": 0.2, "alone": 0.3})


def test_among_equals_the_simplest_and_then_the_cheapest_wins():
    means = {"own": 0.904, "heavy": 0.903, "light": 0.902, "fedavg": 0.7, "alone": 0.6}
    facts = {"own": {"is_personal": True, "bytes": 50}, "heavy": {"bytes": 200}}
    _, end = raced(means, facts=facts | {"light": {"bytes": 100}})
    assert (end.leader, end.winner, end.unsettled) == ("own", "light", [])
    assert raced(means | {"fedavg": 0.9}, facts=facts)[1].winner == "fedavg"


def test_among_equals_one_that_is_badly_calibrated_does_not_win():
    means, facts = {"fedavg": 0.803, "own": 0.8, "alone": 0.6}, {"own": {"is_personal": True}}
    _, end = raced(means, facts=facts, risks={"fedavg": 0.65})
    assert (end.leader, end.winner, end.unsettled) == ("fedavg", "own", [])
    assert raced(means | {"own": 0.7}, facts=facts, risks={"fedavg": 0.65})[1].winner == "fedavg"
    assert raced(means, facts=facts, risks={"fedavg": 0.65, "own": 0.1})[1].winner == "fedavg"


def test_only_the_open_question_gets_more_splits_and_few_rows_ask_for_data():
    race, end = raced({"fedavg": 0.7, "near": 0.712, "bad": 0.3, "alone": 0.4}, spread=0.3)
    splits = {name: len(outcomes) for name, outcomes in race.outcomes.items()}
    assert (splits, race.set_aside) == ({"fedavg": 10, "near": 10, "bad": 2, "alone": 5}, ["bad"])
    assert (end.winner, end.unsettled, end.would_help) == ("near", ["fedavg"], "data")


@pytest.mark.parametrize(
    ("alone", "verdict", "unsettled"),
    [(0.794, "undecided", []), (0.808, "undecided", ["alone"]), (0.9, "worse", [])],
)
def test_it_is_open_while_training_alone_may_be_more_than_the_margin_ahead(
    alone, verdict, unsettled
):
    _, end = raced({"fedavg": 0.8, "alone": alone}, spread=0.17)
    assert (end.gains["alone"].verdict(end.margin), end.unsettled) == (verdict, unsettled)


def test_a_candidate_that_has_not_run_keeps_the_question_open():
    race = SequentialComparison(["fedavg", "late"], ["pooled"], FOLDED)
    race.add("fedavg", 0, Outcome(scored(np.ones(300))))
    end = race.finish()
    assert (end.winner, end.unsettled, end.would_help, end.gains) == (
        "fedavg",
        ["late"],
        "time",
        {},
    )


def test_noisy_runs_ask_for_time_and_then_get_their_answer():
    means = {"fedavg": 0.7, "noisy": 0.75, "alone": 0.4}
    assert raced(means, noise=0.04, budget=6)[1].would_help == "time"
    _, end = raced(means, noise=0.04)
    assert (end.winner, end.unsettled) == ("noisy", [])


def test_when_every_candidate_fails_the_cause_is_named():
    with pytest.raises(RunFailedError, match="fedavg: it diverged"):
        raced({"fedavg": None, "alone": 0.5})


@pytest.mark.slow
def test_the_whole_procedure_seldom_claims_what_is_not_there_and_finds_what_is():
    benchmark = runpy.run_path(str(REPOSITORY / "benchmarks/false_claims.py"))
    world, simulate = benchmark["World"], benchmark["simulate"]
    assert sum(simulate(world("none"), seed)["any"] for seed in range(60)) <= 3
    assert sum(simulate(world("real", "accuracy", lead=1.4), n)["shown"] for n in range(20)) >= 18
