"""How a choice tunes: when a trial stops, which are skipped, and when the settings are settled."""

import pytest

from undrift.studies.choose.tuning import Curve, is_past_the_peak, is_settled, usual


def followed(scores, losses=None):
    curve = Curve(step=1)
    for now, score in enumerate(scores, 1):
        curve.add(now, score, losses and losses[now - 1])
        if curve.has_stalled:
            break
    return curve


def test_a_run_that_overfits_stops_and_keeps_its_best_round():
    curve = followed([0.7, 0.8, 0.79, 0.78, 0.77, 0.76])
    assert (max(curve.scores), curve.rounds, curve.is_improving) == (5, 2, False)


def test_the_patience_grows_with_the_rounds():
    curve = followed([n / 100 for n in range(1, 21)] + [0.2] * 50)
    assert (max(curve.scores), curve.rounds) == (30, 30)


def test_a_falling_loss_is_progress_while_the_score_stands_still():
    curve = followed([0.9] * 8, [1 / 2**n for n in range(8)])
    assert not curve.has_stalled
    assert followed([0.9] * 8, [1] * 8).has_stalled


def test_a_rise_is_improvement_and_a_lucky_round_is_not():
    assert followed([0.5, 0.6, 0.7, 0.8, 0.82, 0.84]).is_improving
    assert not followed([0.5, 0.6, 0.8, 0.8, 0.76, 0.84]).is_improving


def test_a_trial_is_behind_by_its_best_score_at_the_same_round():
    earlier = followed([0.5, 0.8, 0.9])
    assert followed([0.5, 0.7]).is_behind(earlier)
    assert not followed([0.8, 0.1]).is_behind(earlier)


def test_a_rate_beyond_a_worse_one_is_skipped():
    tried = [({"lr": 1}, 0.8), ({"lr": 3}, 0.7), ({"lr": 0.3}, 0.9)]
    assert is_past_the_peak({"lr": 10}, tried)
    assert not is_past_the_peak({"lr": 0.1}, tried)
    assert not is_past_the_peak({"lr": 10, "model": "mlp"}, tried)
    assert not is_past_the_peak({"lr": 10}, [({"lr": 1}, 0.8), ({"lr": 3}, 0.8)])


@pytest.mark.parametrize(
    ("picks", "rows", "expected"),
    [([], 500, False), ([2], 500, True), ([2, 1], 50, False), ([2, 1, 2], 50, True)],
)
def test_few_validation_rows_must_pick_a_trial_twice(picks, rows, expected):
    assert is_settled(picks, rows) == expected


def test_the_usual_trial_comes_with_its_latest_rounds():
    facts = [{"trial": t, "rounds": r} for t, r in ((2, 10), (1, 20), (2, 30))]
    assert usual(facts) == {"trial": 2, "rounds": 30}
