"""Clients that misbehave, restart, leave or lose their disk."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import MessageType, RecordDict
from flwr.compat.common import recorddict_compat as compat
from flwr.proto.node_pb2 import NodeInfo
from flwr.superlink.grid import HttpGrid
from helpers import metrics_of, run_on, summary_of
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.errors import RunFailedError
from server_app.nodes.simulated_faults import draw_faults
from server_app.storage.checkpoint import load_checkpoint
from strategies.transport.state_store import StateStore
from strategies.transport.wire import from_parameters, to_parameters
from undrift.engines.local import FIRST_NODE_ID, LocalGrid, simulated_nodes

SCAFFOLD = "strategy=scaffold clients=3 rounds=4"


def sites():
    return [{"partition-id": n, "state": str(Path(f"site-{n}").resolve())} for n in range(3)]


def after_round(number, action):
    return [lambda _, record: record["round"] == number and action()]


def assert_variates_agree(folder, state_of):
    checkpoint = load_checkpoint(Path(folder, "checkpoint.safetensors"))
    rows = np.sum(json.loads(Path(folder, "partition.json").read_text())["label_counts"], axis=1)
    expected = sum(
        rows[client] / rows.sum() * StateStore(state_of(client)).load(version)["variate"]
        for client, version in checkpoint.versions.items()
    )
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(checkpoint.state["variate"], expected, atol=1e-6)


class TamperingGrid(LocalGrid):
    """Alters client 1's reply in round 2."""

    def __init__(self, tamper):
        super().__init__(simulated_nodes(3))
        self.tamper, self.rounds = tamper, 0

    def send_and_receive(self, messages, *, timeout=None):
        replies = sorted(super().send_and_receive(messages), key=lambda r: r.metadata.src_node_id)
        self.rounds += messages[0].metadata.message_type == MessageType.TRAIN
        if self.rounds == 2:
            result = compat.recorddict_to_fitres(replies[1].content, True)
            sections = from_parameters(result.parameters)
            self.tamper(result, sections)
            result.parameters = to_parameters(sections)
            replies[1].content = compat.fitres_to_recorddict(result, True)
        return replies


@pytest.mark.parametrize(
    ("tamper", "why"),
    [
        (
            lambda _, s: s.update(update=s["update"][:-1]),
            "update is float32[649], not float32[650]",
        ),
        (lambda _, s: s.update(update=s["update"].astype(float)), "update is float64"),
        (
            lambda _, s: s.update(variate_change=s["update"] * np.nan),
            "variate_change is not finite",
        ),
        (lambda _, s: s.update({"undrift.loss": np.array(np.inf)}), "loss is not finite"),
        (lambda _, s: s.update({"undrift.examples": np.array(-5)}), "trained on -5 examples"),
        (lambda _, s: s.pop("variate_change"), "has sections"),
        (lambda result, _: setattr(result, "num_examples", 10**9), "claims 1000000000 examples"),
    ],
)
def test_a_bad_reply_is_dropped_and_logged_and_the_variates_still_agree(tamper, why):
    run_on(f"{SCAFFOLD} out=r", TamperingGrid(tamper))
    assert [line["clients"] for line in metrics_of("r")] == [[0, 1, 2], [0, 2], *[[0, 1, 2]] * 2]
    assert why in metrics_of("r")[1]["dropped"]["1"]
    assert_variates_agree("r", lambda client: Path(f"r/clients/{client}"))


def test_too_few_replies_fail_the_run_and_it_resumes_unharmed():
    with pytest.raises(
        RunFailedError, match=r"round 2 had 2 usable replies.*client 1: has sections"
    ):
        run_on(f"{SCAFFOLD} faults.min_replies=3 out=r", TamperingGrid(lambda _, s: s.clear()))
    assert (summary_of("r")["status"], summary_of("r")["rounds"]) == ("failed", 1)
    assert run_on("resume=r")["weights_sha256"] == run_on(SCAFFOLD)["weights_sha256"]


def test_a_fault_in_a_simulated_client_fails_the_run():
    with pytest.raises(RunFailedError, match="client 0 failed: ZeroDivisionError"):
        run_on("strategy._target_=own_strategies.Buggy")


def test_a_fault_at_one_site_costs_only_its_reply():
    run_on("strategy._target_=own_strategies.Buggy rounds=1 out=r", LocalGrid(sites()))
    assert metrics_of("r")[0]["clients"] == [1, 2]


@pytest.mark.parametrize("new_id", [False, True])
def test_a_restarted_node_rejoins_and_misses_nothing(new_id):
    grid = LocalGrid(sites())

    def restart():
        context = grid.contexts.pop(FIRST_NODE_ID)
        context.state, context.node_id = RecordDict(), FIRST_NODE_ID + 50 * new_id
        grid.contexts[context.node_id] = context

    summary = run_on(SCAFFOLD, grid, after_round(2, restart))
    assert summary["weights_sha256"] == run_on(SCAFFOLD)["weights_sha256"]


class KillingLink(LocalGrid, HttpGrid):
    """A SuperLink whose first node dies with round 2's message, and is back before any poll."""

    rounds = 0

    def get_nodes(self):
        died = {FIRST_NODE_ID: "later"} if self.rounds > 1 else {}
        return [NodeInfo(node_id=n, last_activated_at=died.get(n, "first")) for n in self.contexts]

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        self.rounds += messages[0].metadata.message_type == MessageType.TRAIN
        nodes = [message.metadata.dst_node_id for message in messages]
        self.lost = ids[nodes.index(FIRST_NODE_ID)] if self.rounds == 2 else None
        return ids

    def pull_messages(self, message_ids):
        return super().pull_messages([each for each in message_ids if each != self.lost])


def test_a_round_does_not_wait_for_a_node_that_restarted_with_its_message(monkeypatch):
    monkeypatch.setattr("server_app.nodes.exchange.PULL_SECONDS", 0)
    run_on(f"{SCAFFOLD} faults.timeout=30 out=r", KillingLink(sites()))
    assert [line.get("dropped") for line in metrics_of("r")] == [
        None,
        {"0": "it restarted"},
        None,
        None,
    ]
    assert_variates_agree("r", lambda client: next(Path(f"site-{client}").glob("*/clients/*")))


def test_the_run_goes_on_without_a_node_and_fails_without_any():
    grid = LocalGrid(sites())
    leaving = after_round(1, grid.contexts.popitem) + after_round(2, grid.contexts.clear)
    with pytest.raises(RunFailedError, match=r"round 3 had 0 usable replies.*not connected"):
        run_on(f"{SCAFFOLD} faults.connect_timeout=0.1 out=r", grid, leaving)
    run_on("resume=r", LocalGrid(sites()))
    assert [len(line["clients"]) for line in metrics_of("r")] == [3, 2, 3, 3]
    assert_variates_agree("r", lambda client: next(Path(f"site-{client}").glob("*/clients/*")))


def test_a_lost_disk_stops_the_run_and_a_reset_repairs_the_sum():
    with pytest.raises(
        RunFailedError, match="round 3: client 1: its state from round 2 is missing"
    ):
        run_on(
            f"{SCAFFOLD} out=r", LocalGrid(sites()), after_round(2, lambda: shutil.rmtree("site-1"))
        )
    run_on("resume=r faults.lost_state=reset", LocalGrid(sites()))
    assert ["state_reset" in line for line in metrics_of("r")] == [False, False, True, False]
    assert_variates_agree("r", lambda client: next(Path(f"site-{client}").glob("*/clients/*")))


@given(st.floats(0, 0.99), st.floats(0, 1), st.booleans(), st.integers(1, 12), st.integers(1, 99))
def test_simulated_trouble_always_spares_a_reply(dropout, stragglers, keep, size, server_round):
    changes = {"dropout": dropout, "stragglers": stragglers, "keep_stragglers": keep}
    faults = compose([]).faults.model_copy(update=changes)
    trouble = draw_faults(faults, 0, server_round, range(size))
    assert set(trouble.lost) < set(range(size))
    assert len(trouble.slow) < stragglers * size + 1
    assert trouble == draw_faults(faults, 0, server_round, range(size))


def test_simulated_dropouts_leave_the_variates_in_agreement():
    run_on("strategy=scaffold faults.dropout=0.3 rounds=5 out=r")
    assert {(len(line["clients"]), len(line["dropped"])) for line in metrics_of("r")} == {(7, 3)}
    assert_variates_agree("r", lambda client: Path(f"r/clients/{client}"))


@pytest.mark.parametrize(
    ("keep", "clients", "steps"), [("true", 4, 2 * 8 + 2 * 2), ("false", 2, 16)]
)
def test_stragglers_take_fewer_steps_and_are_kept_or_dropped(keep, clients, steps):
    run_on(
        "partition=iid clients=4 local.steps=8 rounds=1 faults.stragglers=0.5 "
        f"faults.straggler_work=0.25 faults.keep_stragglers={keep} out=r"
    )
    (line,) = metrics_of("r")
    assert (len(line["clients"]), len(line["stragglers"]), line["examples"]) == (
        clients,
        2,
        16 * steps,
    )
