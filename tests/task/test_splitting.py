"""Which rows are held out: by class, within each site, by group and by time."""

import numpy as np
import pytest
from helpers import data_for
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.splitting import held_for_test, held_for_validation
from task.objectives.classes import Classes
from task.objectives.scoring import tally_of

COUNTS = st.lists(st.lists(st.integers(5, 40), min_size=3, max_size=3), min_size=1, max_size=4)
SEEDS = st.integers(0, 99)


def rows_of(counts, **more):
    """Examples with `counts[site][label]` rows of each kind."""
    sites, labels = (np.repeat(i.ravel(), np.ravel(counts)) for i in np.indices(np.shape(counts)))
    return Examples(np.zeros((len(labels), 1)), labels, sites=sites, **more)


def folds_of(examples, seed):
    return np.array(
        [held_for_test(examples, True, np.random.default_rng(seed), k) for k in range(5)]
    )


def counted(examples, is_held, shape):
    cells = np.ravel_multi_index((examples.sites, examples.labels), shape)
    return np.bincount(cells[is_held], minlength=np.prod(shape)).reshape(shape)


@given(COUNTS, SEEDS)
def test_each_fold_is_a_fifth_of_each_class_at_each_site(counts, seed):
    folds = folds_of(examples := rows_of(counts), seed)
    assert (folds.sum(0) == 1).all()
    for fold in folds:
        held = counted(examples, fold, np.shape(counts))
        assert np.abs(held - np.divide(counts, 5)).max() < 1
        assert np.abs(held.sum(1) - np.sum(counts, 1) / 5).max() < 1


@given(COUNTS, st.floats(0.05, 0.5), SEEDS)
def test_validation_is_an_even_share_too(counts, share, seed):
    examples = rows_of(counts)
    is_held = held_for_validation(examples, share, True, np.random.default_rng(seed))
    assert is_held.sum() == round(share * len(examples))
    held = counted(examples, is_held, np.shape(counts))
    assert np.abs(held - np.multiply(counts, is_held.mean())).max() < 2.5


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), SEEDS)
def test_a_rare_class_is_always_trained_on_and_tested_if_it_can_be(rare, seed):
    examples = rows_of([[50, *rare]])
    folds = folds_of(examples, seed)
    assert (folds.sum(0) == 1).all()
    assert {*examples.labels[folds[0]]} == {n for n, c in enumerate([50, *rare]) if c > 2}
    rest = examples.select(np.flatnonzero(~folds[0]))
    kept = rest.labels[~held_for_validation(rest, 0.5, True, np.random.default_rng(seed))]
    assert {*kept} == {*examples.labels}


@given(COUNTS, SEEDS, st.booleans())
def test_a_group_stays_on_one_side(counts, seed, is_timed):
    random, total = np.random.default_rng(seed), np.sum(counts)
    groups, times = random.integers(0, total // 2, total), random.random(total)
    examples = rows_of(counts, groups=groups, times=times if is_timed else None)
    for held in (
        held_for_test(examples, True, random, 0),
        held_for_validation(examples, 0.2, True, random),
    ):
        assert held.any()
        assert not {*groups[held]} & {*groups[~held]}


@given(COUNTS, SEEDS)
def test_each_sites_latest_rows_are_held_out_and_equal_times_stay_together(counts, seed):
    random = np.random.default_rng(seed)
    sites = rows_of(counts).sites
    times = 100.0 * sites + random.permutation(len(sites)) // 2 % 50
    is_held = held_for_test(rows_of(counts, times=times), True, random, 0)
    for site in range(len(counts)):
        here = sites == site
        assert times[here & is_held].min() > times[here & ~is_held].max()
        assert is_held[here].mean() == pytest.approx(0.2, abs=0.1)


def test_training_then_validation_then_test_follow_in_time(tmp_path):
    days = np.random.default_rng(0).permutation(50)
    lines = [f"{np.datetime64('2024-01-20') + day},{day},{day % 2}" for day in days]
    (tmp_path / "t.csv").write_text("\n".join(["date,x,label", *lines]))
    settings = "task=table", "task.path=t.csv", "task.time=date", "task.standardize=false"
    data = data_for(*settings)
    found = [sorted(rows.take().inputs[:, 0]) for rows in (data.train, data.validation, data.test)]
    assert found == [[*range(36)], [*range(36, 40)], [*range(40, 50)]]
    with pytest.raises(BadInputError, match="fold=1 cannot move test rows"):
        data_for(*settings, "fold=1")


def test_a_benchmarks_folds_test_every_row_once():
    tested = np.concatenate([data_for(f"fold={fold}").test.rows for fold in range(5)])
    assert sorted(tested) == [*range(1797)]


@pytest.mark.parametrize("count", [2, 4])
def test_added_tallies_give_the_scores_of_the_pooled_rows(count):
    random, objective = np.random.default_rng(0), Classes("abcd"[:count], has_event=count == 2)
    labels = (random.random(900) ** 3 * count).astype(np.int64)
    logits = (random.normal(size=(900, count)) + np.eye(count)[labels]).astype(np.float32)
    first, second = (tally_of(objective, labels[s], logits[s]) for s in np.s_[:200, 200:])
    scores = objective.scores({name: first[name] + second[name] for name in first})

    chances, truth = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), np.eye(count)[labels]
    judged = slice(1 if count == 2 else 0, None)
    stated, held = (
        (chances[:, 1], labels) if count == 2 else (chances.max(1), logits.argmax(1) == labels)
    )
    gaps = np.bincount((stated * 10).astype(int), stated - held)
    assert scores["calibration_error"] == pytest.approx(np.abs(gaps).sum() / 900, abs=1e-6)
    assert scores["brier"] == pytest.approx(
        metrics.brier_score_loss(labels, chances[:, 1] if count == 2 else chances)
    )
    assert scores["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )
    expected = metrics.average_precision_score(truth[:, judged], chances[:, judged])
    assert scores["pr_auc"] == pytest.approx(expected, abs=3e-3)
