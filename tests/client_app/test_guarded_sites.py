"""Honest runs on our own node, its audit log and its node.toml, and what garbage does to it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    RecordDict,
)
from flwr.common import Parameters
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from guarded import SECRET, TABLE, GuardedGrid, add_lines, audit_of, federation, over_the_wire
from helpers import metrics_of, run_on
from hypothesis import given, settings
from hypothesis import strategies as st

from client_app.app import app
from client_app.site.handler import Site
from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError, RunFailedError
from server_app.nodes.discovery import KeyHolder
from strategies.queries import answers as queries
from strategies.transport.wire import MalformedError, from_parameters, to_parameters, unpack
from undrift.deploy.folder import Deployment
from undrift.engines.flower_tools import free_port
from undrift.engines.local import FIRST_NODE_ID, LocalGrid

NAMES = ["west.2024", "Köln", "east"]
RUN = f"{TABLE} strategy=scaffold rounds=2"
SIMULATED = "task.sites=data clients=3"
LOADER = """
from pathlib import Path
import numpy as np

def load(path):
    with Path(path).with_suffix(".calls").open("a") as file:
        file.write("x")
    return {"train": (np.eye(2)[np.arange(40) % 2], np.arange(40) % 2)}
"""


def test_named_sites_give_the_simulations_weights_and_log_what_left(cli):
    deployment = federation(NAMES, "policy.min_rows = 4")
    summary = run_on(f"{RUN} out=r", GuardedGrid(deployment))
    simulated = run_on(f"{RUN} {SIMULATED}")
    assert (summary["weights_sha256"], summary["sites"]) == (
        simulated["weights_sha256"],
        simulated["sites"],
    )
    logs = [audit_of(deployment.site(client)) for client in range(3)]
    assert [entry["asked"] for entry in logs[0]] == [
        *("hello", "join", "summaries", "join", "statistics", "statistics", "join"),
        *["update", "scores"] * 2,
        "close",
    ]
    assert logs[0][1]["settings"]["strategy"]["name"] == "scaffold"
    assert f"run_id: {logs[0][1]['run']}" in Path("r/config.yaml").read_text().replace("'", "")
    updates = [entry for log in logs for entry in log if entry["sent"] == "update"]
    assert sum(entry["bytes"] for entry in updates) == summary["bytes_up"]
    assert "round 2  update: sent update, " in cli("deploy", "logs", deployment.site(0))[1]
    resumed = run_on("resume=r rounds=3", GuardedGrid(deployment))
    assert resumed["weights_sha256"] == run_on(f"{RUN} {SIMULATED} rounds=3")["weights_sha256"]


def test_masking_works_with_signed_keys_and_beside_a_stock_node():
    deployment = federation(NAMES)
    masked = f"{RUN} rounds=1 task.standardize=false privacy.secure_aggregation=true"
    expected = run_on(f"{masked} {SIMULATED}")["weights_sha256"]
    mixed = GuardedGrid(deployment)
    stock = SiteConfig.read(deployment.site(0)).node_config(deployment.site(0))
    context = Context(1, FIRST_NODE_ID, stock, RecordDict(), {})
    mixed.sites[FIRST_NODE_ID].handle = lambda message: app(message, context)
    assert run_on(masked, mixed)["weights_sha256"] == expected
    for client in range(3):
        add_lines(deployment.site(client), "policy.secure_aggregation = true")
    assert run_on(masked, GuardedGrid(deployment))["weights_sha256"] == expected
    assert "update, masked" in [entry["sent"] for entry in audit_of(deployment.site(0))]


def test_a_stock_node_does_not_pretend_to_keep_a_policy():
    with pytest.raises(BadInputError, match="a stock SuperNode cannot keep"):
        run_on("", LocalGrid([{"partition-id": 0, "policy.min_rows": 5}]))


def test_own_code_runs_once_it_is_allowed_and_its_loader_only_once(cli):
    deployment = federation(["a", "b"])
    cli("new", "strategy", "permitted")
    Path("counted.py").write_text(LOADER)
    own = "strategy=permitted task._target_=counted.load rounds=2"
    with pytest.raises(BadInputError, match=r"site a: refused by its rule policy\.modules"):
        run_on(own, GuardedGrid(deployment))
    for client in range(2):
        add_lines(deployment.site(client), 'policy.modules = ["permitted", "counted.load"]')
    assert run_on(own, GuardedGrid(deployment))["status"] == "completed"
    assert [path.read_text() for path in Path("data").glob("*.calls")] == ["x", "x"]
    del sys.modules["counted"]


def test_a_fault_in_own_code_leaves_as_its_type_alone(monkeypatch):
    def fail(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr("strategies.base.client.Client.train", fail)
    with pytest.raises(RunFailedError, match=r"\(site a: it met a KeyError; its log says more\)"):
        run_on(RUN, GuardedGrid(federation(["a"])))


def test_nothing_leaves_that_cannot_be_logged():
    deployment = federation(["a"])
    (deployment.site(0) / "audit.jsonl").mkdir()
    with pytest.raises(BadInputError, match="cannot write its audit log"):
        run_on(RUN, GuardedGrid(deployment))


def test_a_site_cannot_speak_as_another_and_an_absent_one_is_named():
    grid = GuardedGrid(federation(["a", "b"]))
    grid.key_holders = {FIRST_NODE_ID: KeyHolder(0, "a"), FIRST_NODE_ID + 1: KeyHolder(2, "c")}
    with pytest.raises(BadInputError, match="site c: its key is for partition-id 2, but"):
        run_on(RUN, grid)
    grid.contexts.popitem()
    with pytest.raises(RunFailedError, match="site c did not connect within"):
        run_on(f"{RUN} clients=2 faults.connect_timeout=0.01", grid)


class Fragile(GuardedGrid):
    """Its second site is killed with the chosen messages, after it has done their work."""

    def __init__(self, deployment, fatal, returns=True):
        super().__init__(deployment)
        self.fatal, self.returns, self.seen = fatal, returns, 0

    def deliver(self, message):
        reply, node = super().deliver(message), message.metadata.dst_node_id
        self.seen += node == FIRST_NODE_ID + 1
        if node != FIRST_NODE_ID + 1 or not self.fatal(self.seen, message):
            return reply
        self.sites[node] = Site(self.folders[node])
        if not self.returns:
            del self.contexts[node]
        return Message(Error(ErrorCode.NODE_UNAVAILABLE, "it restarted"), reply_to=message)


def test_a_site_that_is_killed_with_any_message_still_does_its_part(monkeypatch):
    monkeypatch.setattr("server_app.nodes.discovery.POLL_SECONDS", 0)
    deployment, run = federation(["a", "b"]), f"{RUN} rounds=1 clients=2 faults.rejoin_timeout=9"
    whole = run_on(run, GuardedGrid(deployment))
    for fatal in range(1, 9):
        grid = Fragile(deployment, lambda seen, _, fatal=fatal: seen == fatal)
        summary = run_on(run, grid)
        assert grid.seen > 8
        assert summary | {"seconds": 0} == whole | {"seconds": 0}
    assert len([*deployment.site(1).glob("state/*/model/model.safetensors")]) == 9


@pytest.mark.parametrize("stage", Stage.all())
def test_a_site_that_is_killed_in_a_masked_exchange_is_still_in_the_sum(stage, monkeypatch):
    monkeypatch.setattr("server_app.nodes.discovery.POLL_SECONDS", 0)
    left = [stage]

    def is_fatal(_, message):
        given = message.content.config_records.get(RECORD_KEY_CONFIGS, {})
        return given.get(Key.STAGE) in left and left.pop()

    deployment = Deployment.create(Path("fed"), "127.0.0.1", free_port(), NAMES, free_port())
    run = "task=regression task.sites=3 rounds=1 privacy.secure_aggregation=true"
    summary = run_on(f"{run} faults.rejoin_timeout=9", Fragile(deployment, is_fatal))
    assert not left
    assert summary["weights_sha256"] == run_on(f"{run} clients=3")["weights_sha256"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_run_goes_on_without_a_site_that_keeps_dying_or_stays_away(returns, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    monkeypatch.setattr("time.monotonic", lambda: sum(waits))
    is_work = lambda _, message: message.metadata.message_type == MessageType.TRAIN  # noqa: E731
    run_on(
        f"{RUN} faults.rejoin_timeout=9 out=r", Fragile(federation(["a", "b"]), is_work, returns)
    )
    assert [line["clients"] for line in metrics_of("r")] == [[0], [0]]
    assert sum(waits) == pytest.approx(0 if returns else 9, abs=0.3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("policy.min_row = 5", "unknown key policy.min_row; did you mean policy.min_rows?"),
        ("min_rows = 5", "did you mean policy.min_rows?"),
        ('[policy]\ndata = "x"', "unknown key policy.data; did you mean data?"),
        ("policy.min_rows = 0", "policy.min_rows=0 should be greater than or equal to 1"),
        ('policy.secure_aggregation = "yes"', "should be a valid boolean"),
        ("policy.labels = [age]", "node.toml: Invalid value (at line"),
    ],
)
def test_a_fault_in_node_toml_is_named(cli, lines, message):
    cli("deploy", "init", "fed", "--sites", "a")
    add_lines(Path("fed/site-a"), lines)
    for action in ("check", "node"):
        status, printed = cli("deploy", action, Path("fed/site-a").resolve())
        assert (status, message in printed) == (2, True)


def test_the_policy_in_a_new_node_toml_holds_once_it_is_uncommented(cli):
    cli("deploy", "init", "fed", "--sites", "a")
    path = Path("fed/site-a/node.toml")
    text = path.read_text().replace("# policy.", "policy.").replace("\n", "\r\n")
    path.write_text(text, "utf-8-sig")
    policy = SiteConfig.read(path.parent).policy
    assert policy.model_dump(exclude_defaults=True).keys() == type(policy).model_fields.keys()


# Fuzzing. The seeds are the messages of an honest run, which random bytes would never come near.


class Recording(GuardedGrid):
    def __init__(self, deployment):
        super().__init__(deployment)
        self.messages = []

    def deliver(self, message):
        self.messages.append(over_the_wire(message))
        return super().deliver(message)


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data[: draw(st.sampled_from([None, None, len(data) // 2]))])


VALUES = st.one_of(
    st.booleans(), st.integers(-3, 9), st.floats(-9, 9), st.just(float("nan")), st.text(max_size=9)
)


def spoil(draw, content):
    name = draw(st.sampled_from(sorted(content)))
    record = content[name]
    key = draw(st.sampled_from(sorted(record)))
    if isinstance(record, ArrayRecord):
        old = record[key]
        record[key] = Array(old.dtype, old.shape, old.stype, draw(damaged(old.data)))
    elif (how := draw(st.integers(0, 5))) == 0:
        del record[key]
    elif how == 1:
        content[draw(st.sampled_from([name, "Join", "init", "other"]))] = ConfigRecord()
    elif "json" in record and how > 2:
        note = block = json.loads(record["json"])
        while isinstance(inner := block[key := draw(st.sampled_from(sorted(block)))], dict):
            block = inner
        block[key] = draw(VALUES | st.none() | st.lists(VALUES, max_size=2))
        record["json"] = json.dumps(note)
    else:
        record[key] = draw(VALUES | st.binary(max_size=9))


@pytest.mark.parametrize("examples", [60, pytest.param(6000, marks=pytest.mark.slow)])
def test_a_damaged_message_gets_an_answer_and_a_log_line_and_changes_no_other_file(examples):
    deployment = federation(["a"], 'policy.features = ["dose", "ward"]\npolicy.labels = "outcome"')
    run_on(f"{RUN} rounds=1", grid := Recording(deployment))
    honest, site = grid.messages[:], deployment.site(0)
    join = [message for message in honest if "Join" in message.content][-1]

    def files():
        return {p for p in Path().resolve().rglob("*") if site / "state" not in p.parents}

    @settings(max_examples=examples)
    @given(st.data())
    def send(data):
        message = over_the_wire(data.draw(st.sampled_from(honest)))
        spoil(data.draw, message.content)
        if "Join" not in message.content and "Hello" not in message.content:
            assert grid.deliver(join).has_content()
        lines = (site / "audit.jsonl").read_bytes().count(b"\n")
        reply = grid.deliver(message)
        assert (site / "audit.jsonl").read_bytes().count(b"\n") == lines + 1
        assert SECRET.lower() not in repr(reply).lower()

    before = files()
    send()
    assert {path for path in files() - before if ".hypothesis" not in path.parts} == set()


@pytest.mark.parametrize("examples", [60, pytest.param(20000, marks=pytest.mark.slow)])
def test_damaged_arrays_are_read_or_refused_as_malformed(examples):
    sections = {"update": np.arange(6, dtype=np.float32), "counters": np.arange(2)}
    [packed], [answer] = (
        to_parameters(sections).tensors,
        queries.as_result(sections).metrics.values(),
    )

    @settings(max_examples=examples)
    @given(damaged(packed), damaged(packed[128:]), damaged(answer))
    def read(array, file, compressed):
        result = queries.as_result({})
        result.metrics = dict.fromkeys(result.metrics, compressed)
        for decode, given_bytes in (
            (lambda: from_parameters(Parameters([array], "")), array),
            (lambda: unpack(file), file),
            (lambda: queries.sections_of(result, 999), bytes(999)),
        ):
            try:
                assert sum(each.nbytes for each in decode().values()) <= len(given_bytes)
            except MalformedError:
                continue

    read()
