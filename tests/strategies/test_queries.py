"""A query's way through a site's door, and what too few people stand behind."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from guarded import GuardedGrid, add_lines, audit_of, federation
from helpers import REPOSITORY, metrics_of, run_on
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import undrift
from strategies.queries.suppression import with_complements

RUN = "task=table task.label=ill model=linear rounds=1 out=r"
ASKED = {}


class Ages(undrift.Query):
    """All of a site's people, by decade from the forties."""

    times: np.ndarray

    def shapes(self):
        return {"counts": 3, "people": ()}

    def compute(self, site):
        return {
            "counts": self.support(site)["counts"] * self.times,
            "people": site.examples.count_people(),
        }

    def support(self, site):
        table = site.table("all")
        return {"counts": table.people_by(table["age"] // 10 - 4, 3)}


class Asks(undrift.FedAvg):
    def after_rounds(self, ask):
        ASKED["answer"] = ASKED["how"](ask, Ages(times=np.array(2.0)))


def write_sites(*sites):
    Path("sites").mkdir()
    for name, counts in zip("abcd", sites, strict=False):
        ages = np.repeat([40, 50, 60], counts) + np.linspace(0, 9, sum(counts))
        table = pandas.DataFrame({"age": ages, "ill": np.arange(len(ages)) % 2})
        table.to_csv(f"sites/{name}.csv", index=False)


def asked(how, settings=""):
    ASKED["how"] = how
    shutil.rmtree("r", ignore_errors=True)
    own = "strategy._target_=test_queries.Asks task.sites=sites policy.min_rows=5"
    run_on(f"{RUN} {own} clients={len([*Path('sites').iterdir()])} {settings}")
    return ASKED["answer"]


def same(found, expected):
    np.testing.assert_array_equal(found["counts"] / 2, expected)


def test_a_site_withholds_a_small_cell_and_the_next_smallest():
    write_sites([2, 10, 30], [0, 20, 20], [3, 30, 9])
    each = asked(lambda ask, query: ask.each(query))
    same(each[0], [np.nan, np.nan, 30])
    same(each[1], [0, 20, 20])
    same(each[2], [np.nan, 30, np.nan])
    same(asked(lambda ask, query: ask.sum(query, partial=True)), [0, 50, 50])


@pytest.mark.parametrize("settings", ["", "privacy.secure_aggregation=true"])
def test_a_sum_is_masked_unasked_so_that_it_stays_exact(settings):
    write_sites([2, 10, 30], [0, 20, 20], [3, 30, 9])
    same(asked(lambda ask, query: ask.sum(query), settings), [5, 60, 59])


def test_a_masked_sum_withholds_what_is_small_at_all_sites_together():
    write_sites([2, 10, 30], [0, 20, 20], [2, 30, 9])
    same(asked(lambda ask, query: ask.sum(query)), [np.nan, 60, np.nan])


def test_two_sites_cannot_mask():
    write_sites([2, 10, 30], [0, 20, 20])
    same(asked(lambda ask, query: ask.sum(query)), [np.nan, np.nan, 50])
    with pytest.raises(undrift.RunFailedError, match="3 or more sites"):
        asked(lambda ask, query: ask.sum(query, masked=True))


@given(arrays(int, array_shapes(max_dims=2, max_side=5), elements=st.integers(0, 12)))
def test_no_total_gives_away_a_small_cell(people):
    thin = (people > 0) & (people < 5)
    hidden = with_complements(thin, people / 5)
    assert hidden[thin].all()
    assert hidden.any() == thin.any()
    for flags, sizes in ((hidden, people), (hidden.T, people.T)):
        for line, counts in zip(np.atleast_2d(flags), np.atleast_2d(sizes), strict=True):
            if line.any() and counts[~line].any():
                assert line.sum() > 1
                assert counts[line].sum() >= 5


def test_the_example_runs_at_sites_that_list_its_module(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    deployment = federation(["a"])
    ages = np.repeat([30, 60, 80], [50, 30, 20]) + np.arange(100) / 100
    pandas.DataFrame({"age": ages, "ill": np.arange(100) % 2}).to_csv("data/a.csv", index=False)
    offered = 'policy.features = "age"\npolicy.labels = "ill"'
    add_lines(deployment.site(0), offered, 'policy.modules = ["histogram.Surveyed"]')
    settings = f"{RUN} strategy._target_=histogram.Surveyed"
    with pytest.raises(undrift.RunFailedError, match="query=histogram:Histogram is neither"):
        run_on(settings, GuardedGrid(deployment))
    config = deployment.site(0) / "node.toml"
    config.write_text(config.read_text().replace("histogram.Surveyed", "histogram"))
    summary = run_on(f"{settings} out=s", GuardedGrid(deployment))
    [line] = metrics_of("s")
    assert sum(line["ages"]) == summary["sites"]["a"]["train_rows"]
    assert line["ages"] == pytest.approx([36, 22, 14], abs=5)
    assert "a histogram of age" in [entry["sent"] for entry in audit_of(deployment.site(0))]
