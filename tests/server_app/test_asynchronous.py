"""The virtual clock, and rounds that do not wait for the slowest."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import Q2, Toy, metrics_of, odd_and_even_sites, run_on
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from conf.compose import compose
from strategies.base.replies import Reply
from task.seeds import stream
from task.training import schedule
from undrift.engines.local import FIRST_NODE_ID, LocalGrid
from undrift.report.comparison import compare
from undrift.report.history import History
from undrift.report.plots import problem_plots

SMALL = "model=linear clients=6 local.batch_size=64 eval_every=100"


def weights_of(folder):
    return load_file(Path(folder, "checkpoint.safetensors"))["trainable"]


def pace(client, spread):
    return np.exp(spread * stream(0, "clock", client).standard_normal(2))


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 30), st.none() | st.floats(0.001, 1))
def test_the_clock_counts_the_examples_that_a_client_sees(rows, batch, steps, share):
    local = LOCAL.model_copy(update={"steps": steps, "batch_size": batch, "batch_share": share})
    batches = [*itertools.islice(schedule.step_rows(local, rows, stream(0, "rows")), steps)]
    assert schedule.examples_seen(local, rows) == sum(map(len, batches))
    assert len(batches[0]) == min(rows, batch, max(1, round(share * rows)) if share else batch)


LOCAL = compose([]).local


@pytest.mark.parametrize("spread", [0, 1])
def test_a_round_lasts_as_long_as_its_slowest_client_and_the_clock_changes_no_weight(spread):
    settings = f"{SMALL} local.steps=2 local.batch_size=5 fraction=0.5 rounds=3"
    timed = run_on(f"{settings} clock.spread={spread} clock.speed=2 clock.bandwidth=1e4 out=r")
    now = 0
    for line in metrics_of("r"):
        traffic = (line["bytes_up"] + line["bytes_down"]) / 3
        now += max(
            (np.array([10 / 2, traffic / 1e4]) / pace(c, spread)).sum() for c in line["clients"]
        )
        assert line["virtual_seconds"] == pytest.approx(now)
    plain = run_on(f"{settings} out=plain")
    assert timed["virtual_seconds"] == pytest.approx(now)
    assert plain["weights_sha256"] == timed["weights_sha256"]
    assert "virtual_seconds" not in plain


def test_stale_updates_shrink_and_the_others_do_not_grow_to_make_up():
    strategy = Toy("strategy=fedbuff", Q2).strategy
    replies = [
        Reply(0, {"update": np.float32([4])}, 0.5, 0.5, staleness=0),
        Reply(1, {"update": np.float32([8])}, 0.5, 0.5, staleness=3),
    ]
    assert strategy.aggregate(replies) == pytest.approx([(4 + 8 / 2) / 2])


def test_a_buffer_of_everyone_is_fedavg_where_clients_are_of_one_size():
    settings = "task=regression rounds=3 clock.spread=1"
    plain = run_on(f"{settings} out=plain")
    clients = len(metrics_of("plain")[0]["clients"])
    buffered = run_on(f"{settings} strategy=fedbuff strategy.buffer={clients} out=r")
    np.testing.assert_allclose(weights_of("r"), weights_of("plain"), atol=1e-6)
    assert buffered["virtual_seconds"] == pytest.approx(plain["virtual_seconds"])


def test_arrivals_follow_each_clients_own_pace():
    settings = "local.steps=1 local.batch_size=1 clock.speed=1 clock.bandwidth=1e18 clock.spread=1"
    run_on(f"{SMALL} {settings} strategy=fedbuff strategy.buffer=1 rounds=25 out=r")
    events = sorted((n / pace(c, 1)[0], c) for c in range(6) for n in range(1, 26))[:25]
    last = dict.fromkeys(range(6), 0)
    for line, (time, client) in zip(metrics_of("r"), events, strict=True):
        assert (line["clients"], line["virtual_seconds"]) == ([client], pytest.approx(time))
        assert line["staleness"] == line["round"] - 1 - last[client]
        last[client] = line["round"]


@pytest.mark.parametrize("parts", ["codec=randk server_opt=momentum", "fraction=0.5 refit=ridge"])
def test_a_resumed_run_takes_the_replies_that_were_under_way(parts):
    settings = f"{SMALL} strategy=fedbuff strategy.buffer=2 clock.spread=0.5 {parts}"
    whole = run_on(f"{settings} rounds=12 out=whole")
    run_on(f"{settings} rounds=5 out=r")
    resumed = run_on("resume=r rounds=12")
    assert max(line["staleness"] for line in metrics_of("r")) > 0
    for key in ("weights_sha256", "virtual_seconds", "bytes_up", "bytes_down"):
        assert resumed[key] == whole[key]


class SlowFirstSite(LocalGrid):
    """Its first site's training takes as long as three of the other's."""

    pulls = 0

    def pull_messages(self, message_ids):
        def is_ready(message):
            if message.metadata.message_type != "train":
                return True
            if message.metadata.dst_node_id == FIRST_NODE_ID:
                self.pulls += 1
                return self.pulls % 4 == 0
            return self.pulls % 4 != 0

        ready = [name for name in message_ids if is_ready(self._pending[name])]
        return super().pull_messages(ready) if ready else []


def test_real_sites_count_as_they_arrive():
    settings = "task=digits model=linear strategy=fedbuff strategy.buffer=1 rounds=5 eval_every=5"
    sites = odd_and_even_sites()
    summary = run_on(f"{settings} clients=2 out=r", SlowFirstSite(sites))
    lines = metrics_of("r")
    assert [line["clients"] for line in lines] == [[1], [1], [1], [0], [1]]
    assert [line["staleness"] for line in lines] == [0, 0, 0, 3, 1]
    assert summary["status"] == "completed"
    assert "virtual_seconds" not in summary


@pytest.mark.parametrize(
    ("more", "expected"),
    [("", [[1], [1], [0, 1]]), ("early_stopping.patience=9", [[0, 1]] * 3)],
)
def test_scores_wait_for_a_busy_site_only_at_the_end_or_for_early_stopping(more, expected):
    settings = f"task=digits model=linear strategy=fedbuff strategy.buffer=1 rounds=3 {more}"
    run_on(f"{settings} clients=2 out=r", SlowFirstSite(odd_and_even_sites()))
    assert [line["evaluated"] for line in metrics_of("r")] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("strategy=fedbuff strategy.buffer=11", "only 10 clients train"),
        ("strategy=fedbuff faults.min_replies=4", "a round has 3 replies"),
        ("strategy=fedbuff faults.dropout=0.2", "use clock.spread"),
        ("strategy=fedbuff privacy.secure_aggregation=true", "start from different weights"),
        ("clock.spread=1 privacy.noise=1 fraction=0.5", "shows the secret cohort"),
    ],
)
def test_what_cannot_be_asynchronous_or_timed_is_refused(cli, settings, message):
    status, printed = cli("run", *settings.split())
    assert status == 2
    assert message in printed


def test_the_report_plots_against_virtual_time_where_there_is_one():
    for name, clock in (("timed", "clock.spread=1"), ("plain", "")):
        run_on(f"{SMALL} rounds=2 eval_every=1 {clock} out={name}/r")
        [problem] = compare(Path(name)).problems
        curve = History(problem.methods[0], 0).curve("test_accuracy")
        times = [line["virtual_seconds"] for line in metrics_of(f"{name}/r") if clock]
        assert curve.get("virtual time", []) == times
        assert ("virtual seconds" in repr(problem_plots(problem, None))) == bool(clock)
