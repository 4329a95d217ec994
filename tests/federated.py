"""Two ways to have a federation up in this process, for `undrift deploy ...` and `conduct`."""

import contextlib
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import httpx
from guarded import GuardedGrid
from helpers import wait_for
from loopback import serving

from client_app import joined_run
from client_app.site.handler import Site
from server_app.nodes.discovery import KeyHolder
from undrift.deploy.flower.fleet import FleetConnection
from undrift.deploy.flower.registry import connected_clients


class StudyGrid(GuardedGrid):
    is_lost = False

    def __init__(self, deployment):
        super().__init__(deployment)
        self._clients = dict(zip(self.folders, deployment.clients(), strict=True))
        self._names = {client: deployment.name(client) for client in deployment.clients()}
        self.show(deployment.clients())

    def show(self, wanted):
        self._shown = [node for node, client in self._clients.items() if client in wanted]
        holders = {n: KeyHolder(c, self._names[c]) for n, c in self._clients.items()}
        self.key_holders = {node: holders[node] for node in self._shown}

    def get_node_ids(self):
        return self._shown


@contextlib.contextmanager
def without_network(deployment, kind=StudyGrid):
    """The sites keep their policies, ledgers and audit logs, and messages are function calls."""

    def in_one_run(_, work, timeout, wanted=None, needed=()):
        (grid := kind(deployment)).show(wanted or deployment.clients())
        return work(grid)

    # Each site would have a process of its own, and so a model of its own.
    prepare = functools.lru_cache(len(deployment.clients()))(joined_run._prepare.__wrapped__)
    with (
        mock.patch("undrift.deploy.server.training.in_one_run", in_one_run),
        mock.patch.object(joined_run, "_prepare", prepare),
    ):
        yield


@contextlib.contextmanager
def on_loopback(deployment):
    """The real server and each site's real connection, in threads. Yields the runs that they saw."""
    seen, is_over, turn = SimpleNamespace(runs=set()), threading.Event(), threading.Lock()

    def be_site(folder):
        site, link = Site(folder), FleetConnection(folder, deployment.address)
        with contextlib.suppress(httpx.HTTPError), link.active():
            while not is_over.is_set():
                if message := link.receive():
                    seen.runs.add(message.metadata.run_id)
                    with turn:  # the sites of one process share a model
                        reply = site.handle(message)
                    link.send(reply)

    with serving(deployment):
        for folder in map(deployment.site, deployment.clients()):
            threading.Thread(target=be_site, args=[folder], daemon=True).start()
        try:
            wait_for(lambda: len(connected_clients(deployment)) == len(deployment.clients()))
            yield seen
        finally:
            is_over.set()
