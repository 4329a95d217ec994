import json
from pathlib import Path

import numpy as np
import pytest
from helpers import data_for, run_on
from hypothesis import given
from hypothesis import strategies as st

from conf import schema
from conf.compose import compose
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.partitions import skew, split_alike, split_rows


def dirichlet(alpha, balanced=False):
    return schema.Dirichlet(name="dirichlet", alpha=alpha, balanced=balanced)


def examples(labels, sites=None):
    """Texts whose lengths, like their sites, follow from their place."""
    labels, places = np.array(labels), np.arange(len(labels))
    offsets = np.cumsum([0, *(1 + places % 7)])
    return Examples(np.zeros(offsets[-1]), labels, offsets, places % 5 if sites is None else sites)


def counts(parts, labels):
    return np.array([np.bincount(labels[rows], minlength=labels.max() + 1) for rows in parts])


ALPHAS = st.floats(-6, 6).map(lambda power: 10**power)
PARTITIONS = st.one_of(
    st.builds(dirichlet, ALPHAS, st.booleans()),
    st.builds(schema.Quantity, name=st.just("quantity"), alpha=ALPHAS),
    st.builds(schema.Shards, name=st.just("shards"), per_client=st.integers(1, 5)),
    st.sampled_from(
        [
            compose(["task=ag_news", f"partition={n}"]).partition
            for n in ("iid", "length", "natural")
        ]
    ),
)
LABELS = st.lists(st.integers(0, 9), min_size=1)


@given(PARTITIONS, LABELS, LABELS, st.integers(1, 300), st.integers(0, 99))
def test_every_row_goes_to_exactly_one_client(partition, labels, test_labels, clients, seed):
    train = examples(labels)
    parts = split_rows(partition, train, clients, seed)
    test_parts = split_alike(partition, train, parts, examples(test_labels), seed)
    assert len(parts) == len(test_parts) == clients
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert sorted(np.concatenate(test_parts)) == list(range(len(test_labels)))
    assert all(len(own) or not len(test) for own, test in zip(parts, test_parts, strict=True))
    assert all(map(np.array_equal, parts, split_rows(partition, train, clients, seed)))
    assert all((parts.owners[rows] == client).all() for client, rows in enumerate(parts))
    assert np.array_equal(parts.counts(train.labels, max(labels) + 1), counts(parts, train.labels))


@given(st.integers(1, 10), st.integers(10, 40), st.integers(0, 99))
def test_each_client_gets_its_number_of_classes(per_client, clients, seed):
    labels = np.arange(1000) % 10
    partition = schema.Classes(name="classes", per_client=per_client)
    held = counts(split_rows(partition, examples(labels), clients, seed), labels)
    assert ((held > 0).sum(1) == per_client).all()
    assert (held.sum(0) == 100).all()


@pytest.mark.parametrize("alpha", [0.1, 1.0, 100.0])
def test_class_shares_have_the_variance_of_a_dirichlet(alpha):
    labels, clients = np.arange(200_000) % 400, 5
    shares = counts(split_rows(dirichlet(alpha), examples(labels), clients, 0), labels) / 500
    assert shares.var() == pytest.approx(0.2 * 0.8 / (clients * alpha + 1), rel=0.1)


def test_a_thousand_skewed_clients_need_no_redraw():
    parts = split_rows(dirichlet(0.1), examples(np.arange(60_000) % 10), 1000, 0)
    assert sum(map(len, parts)) == 60_000


@given(st.integers(0, 99))
def test_a_balanced_split_gives_a_full_client_no_more_classes(seed):
    labels = np.arange(5000) % 10
    held = counts(split_rows(dirichlet(0.5, balanced=True), examples(labels), 10, seed), labels)
    assert not held[held.cumsum(1) - held >= 500].any()


def test_each_partition_has_its_own_kind_of_skew():
    train = examples(np.arange(7000) % 10)

    def split(*settings):
        return split_rows(compose(["task=ag_news", *settings]).partition, train, 10, 0)

    assert {len(rows) for rows in split("partition=iid")} == {700}
    assert ((counts(split("partition=shards"), train.labels) > 0).sum(1) <= 2).all()
    unequal = counts(split("partition=quantity"), train.labels)
    assert unequal.sum(1).std() > 300
    assert skew(unequal) < 0.06
    lengths = [train.lengths()[rows] for rows in split("partition=length")]
    assert all(lengths[n].max() <= lengths[n + 1].min() for n in range(9))
    assert [set(train.sites[rows]) for rows in split("partition=natural")] == [
        {n % 5} for n in range(10)
    ]


def test_test_data_follow_each_clients_distribution():
    train, test = examples(np.arange(9000) % 10), examples(np.arange(3000) % 10)
    parts = split_rows(dirichlet(0.1), train, 12, 0)
    own = counts(split_alike(dirichlet(0.1), train, parts, test, 0), test.labels)
    assert np.abs(own - counts(parts, train.labels) / 3).max() < 1
    natural = schema.Natural(name="natural", column=None)
    parts = split_alike(natural, train, split_rows(natural, train, 5, 0), test, 0)
    assert [set(test.sites[rows]) for rows in parts] == [{n} for n in range(5)]


def test_skew_by_hand():
    assert skew(np.array([[2, 4], [1, 2], [0, 0]])) == 0
    assert skew(np.eye(4) * 5) == 0.75


def test_a_named_partitioner_must_deal_every_row():
    settings = ["partition._target_=own_code.ByLabel", "clients=5"]
    train = data_for().train
    parts = split_rows(compose(settings).partition, train, 5, 0)
    assert [set(train.labels[rows]) for rows in parts] == [{n, n + 5} for n in range(5)]
    with pytest.raises(BadInputError, match="every row must go to exactly one"):
        split_rows(compose([*settings, "+partition.drop=1"]).partition, train, 5, 0)


def test_the_partition_command_shows_the_split_that_a_run_uses(cli):
    status, printed = cli("partition", "partition=classes", "clients=5", "out=p")
    run_on("partition=classes clients=5 rounds=0 out=r")
    stored = json.loads(Path("p/partition.json").read_text())
    assert (status, stored) == (0, json.loads(Path("r/partition.json").read_text()))
    assert "Label skew 0.800" in printed
    assert sorted(path.name for path in Path("p").iterdir()) == [
        *("description.json", "partition.json", "partition.png"),
        *("report.html", "table1.csv", "table1.tex"),
    ]
