"""Slow uplinks, deadlines and the server's memory, with the real server and a site's connection."""

import contextlib
import datetime
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.proto.node_pb2 import Node
from guarded import add_lines, numbered
from helpers import REPOSITORY, metrics_of, rounds_logged, wait_for
from loopback import Throttle, serving

from conf.overrides import parse
from server_app.nodes.discovery import ABSENCES
from server_app.nodes.exchange import Pending
from undrift.deploy.flower.fleet import EXPIRED, FleetConnection
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.rehearsal import Rehearsal
from undrift.deploy.server.training import deployed_config, train
from undrift.engines.processes import supervised

TIMEOUT, MEGABYTE = 1000, 2**20
_CLOCKS = [
    "flwr.server.superlink.linkstate.in_memory_linkstate.now",
    "flwr.supercore.corestate.in_memory_corestate.now",
]


def payload(size):
    """One object, as SecAgg+ sends a masked update."""
    return RecordDict({"masked": ConfigRecord({"vector": os.urandom(size)})})


class Network:
    """A run on two sites, of which `slow` is behind the throttle."""

    def __init__(self, stack, monkeypatch):
        self.deployment, self.monkeypatch = numbered(), monkeypatch
        # Nothing here is to depend on a heartbeat, while the clocks jump.
        monkeypatch.setattr("undrift.deploy.flower.fleet.HEARTBEAT_SECONDS", 1800)
        monkeypatch.setattr("undrift.deploy.flower.connecting.HEARTBEAT_PERIOD", 1800)
        monkeypatch.setattr("undrift.deploy.flower.routes.HOLD_SECONDS", 0.02)
        monkeypatch.setattr("server_app.nodes.exchange.PULL_SECONDS", 0)
        self.state = stack.enter_context(serving(self.deployment))
        monkeypatch.setattr(self.state, "_cleanup_expired_task_tokens_locked", lambda: None)
        self.pool = stack.enter_context(ThreadPoolExecutor())
        self.throttle = stack.enter_context(Throttle(self.deployment.port))
        self.fast = FleetConnection(self.deployment.site(0), self.deployment.address)
        self.slow = FleetConnection(self.deployment.site(1), self.throttle.address)
        for connection in (self.fast, self.slow):
            stack.enter_context(connection.active())
        self.grid = DeploymentGrid(self.deployment)
        stack.enter_context(self.grid.running())
        stack.callback(self.throttle.lift)
        self.fast_id, self.slow_id = self.grid.key_holders

    def ask(self, *nodes, size=10):
        pending = Pending(self.grid, TIMEOUT)
        pending.push([Message(payload(size), node, "train", ttl=TIMEOUT) for node in nodes])
        return pending

    def stalled_upload(self):
        """Return the slow site's reply, which is under way and goes no further."""
        reply = Message(payload(MEGABYTE), reply_to=self.slow.receive())
        self.throttle.allowance = MEGABYTE // 2
        sending = self.pool.submit(self.slow.send, reply)
        self.throttle.await_stall()
        return reply, sending

    def jump(self, seconds, *more_clocks):
        later = SimpleNamespace(
            time=lambda: time.time() + seconds,
            monotonic=lambda: time.monotonic() + seconds,
            sleep=time.sleep,
        )
        for module in ("server_app.nodes.exchange", "undrift.deploy.flower.transfers"):
            self.monkeypatch.setattr(f"{module}.time", later)
        for clock in (*_CLOCKS, *more_clocks):
            self.monkeypatch.setattr(
                clock, lambda: datetime.datetime.fromtimestamp(later.time(), datetime.UTC)
            )


@pytest.fixture
def network(monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Network(stack, monkeypatch)


def test_a_whole_reply_is_taken_while_an_earlier_one_is_still_on_its_way(network):
    pending = network.ask(network.fast_id, network.slow_id)
    late, sending = network.stalled_upload()
    assert pending.pull() == {}
    network.fast.send(early := Message(payload(10), reply_to=network.fast.receive()))
    assert pending.pull() == {network.fast_id: early.content}
    network.throttle.lift()
    sending.result()
    assert pending.pull() == {network.slow_id: late.content}
    assert len(network.state.object_store) == 0


def test_at_the_deadline_the_site_that_answered_is_kept_and_the_one_uploading_is_dropped(network):
    pending = network.ask(network.fast_id, network.slow_id)
    _, sending = network.stalled_upload()
    network.fast.send(early := Message(payload(10), reply_to=network.fast.receive()))
    network.jump(TIMEOUT + 1)  # with no pull in between, as when the server is busy
    replies = pending.pull()
    assert replies[network.fast_id] == early.content
    assert replies[network.slow_id].reason == f"no reply within {TIMEOUT} s"
    network.throttle.lift()
    assert isinstance(sending.exception(), EXPIRED)
    assert len(network.state.object_store) == 0


def test_an_expired_message_leaves_the_servers_memory_while_the_run_goes_on(network):
    store, pending = network.state.object_store, network.ask(network.slow_id, size=MEGABYTE)
    assert sum(len(entry.content) for entry in store.store.values()) > MEGABYTE
    network.jump(TIMEOUT + 1)
    assert pending.pull()[network.slow_id].code in ABSENCES
    assert (len(store), network.state.num_message_ins()) == (0, 0)


def test_a_reply_that_nobody_takes_leaves_the_servers_memory_too(network):
    network.ask(network.fast_id)
    network.fast.send(Message(payload(MEGABYTE), reply_to=network.fast.receive()))
    network.jump(2 * TIMEOUT + 1)
    assert [*network.grid.pull_messages([])] == []
    assert len(network.state.object_store) == 0


def test_one_object_may_take_longer_than_flowers_signatures_and_sessions_last(network):
    pending = network.ask(network.slow_id)
    reply, sending = network.stalled_upload()
    checking = "flwr.superlink.routers.fleet.node_auth.now"
    network.jump(400, checking, "flwr.supernode.node_auth_http_interceptor.now")
    network.throttle.lift()
    sending.result()
    assert pending.pull() == {network.slow_id: reply.content}


def test_the_timeout_of_a_connection_is_for_silence_and_not_for_a_whole_body(network):
    """httpx allows each piece of a request's stream its own timeout."""
    pieces = []
    hooks = network.fast._fleet._client.event_hooks["request"]
    hooks.append(lambda request: pieces.extend(map(len, request.stream)))
    pending = network.ask(network.fast_id)
    network.fast.send(reply := Message(payload(MEGABYTE), reply_to=network.fast.receive()))
    assert pending.pull() == {network.fast_id: reply.content}
    assert (max(pieces), sum(pieces) > MEGABYTE) == (65_536, True)


def test_half_a_reply_from_a_site_that_restarted_holds_nothing_up(network):
    pending = network.ask(network.slow_id)
    network.stalled_upload()
    with FleetConnection(network.deployment.site(1), network.deployment.address).active():
        assert pending.pull()[network.slow_id].reason == "its connection broke"
    assert len(network.state.object_store) == 0


@pytest.mark.parametrize("size", [10, MEGABYTE])
def test_a_site_cannot_pose_as_another_or_as_the_server(network, size):
    network.ask(network.fast_id)
    theirs = network.fast.receive()
    order = Message(payload(size), network.fast_id, "train")
    for forged in (Message(payload(size), reply_to=theirs), order):
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            network.slow.send(forged)
    upload = PushObjectRequest(node=Node(node_id=network.fast_id), object_content=bytes(size))
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        network.slow._fleet.PushObject(upload)


@contextlib.contextmanager
def real_nodes(count):
    """Yield the federation, and the throttle before its first site."""
    rehearsal = Rehearsal(numbered(sites=count), Path.cwd())
    deployment, log = rehearsal.deployment, Path("slow.log").resolve()
    with rehearsal.server(), Throttle(deployment.port) as throttle, contextlib.ExitStack() as stack:
        command = [str(deployment.site(0) / "start.sh"), "--superlink", throttle.address]
        stack.enter_context(supervised(command, log, rehearsal.env))
        for client in range(1, count):
            stack.enter_context(rehearsal.site(client))
        yield deployment, throttle


def config_of(settings):
    return deployed_config(parse(f"partition=iid local.steps=1 out=r {settings}".split())[0])


@pytest.mark.slow
def test_a_real_node_that_misses_a_deadline_is_dropped_alone_and_takes_part_again():
    config = config_of(
        "model=mlp model.hidden=16000 rounds=2 faults.timeout=15"
    )  # 4.8 MB an update
    with real_nodes(2) as (deployment, throttle), ThreadPoolExecutor() as pool:
        throttle.allowance = 3 * MEGABYTE
        run = pool.submit(train, deployment, config)
        wait_for(lambda: rounds_logged("r") or run.done(), 300)
        throttle.lift()
        run.result()
    assert [line["clients"] for line in metrics_of("r")] == [[1], [0, 1]]
    assert metrics_of("r")[0]["dropped"] == {"0": "no reply within 15 s"}
    assert "The server stopped waiting" in Path("slow.log").read_text()


@pytest.mark.slow
def test_a_masked_update_of_11_million_weights_passes_at_8_mbit_a_second(monkeypatch):
    own = "model._target_=own_code.ElevenMillion"
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{REPOSITORY / 'tests'}")
    with real_nodes(3) as (deployment, throttle):
        for client in range(3):
            add_lines(deployment.site(client), 'policy.modules = ["own_code"]')
        throttle.rate = 10**6
        train(deployment, config_of(f"{own} privacy.secure_aggregation=true rounds=1"))
    [line] = metrics_of("r")
    assert (line["clients"], line["bytes_up"] > 3 * 8 * 11_000_000) == ([0, 1, 2], True)
