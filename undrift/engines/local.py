"""The local engine: a Flower Grid whose nodes are calls in this process, or in a pool."""

import functools
import itertools
import logging
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import loky
import torch
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from client_app.app import app
from conf.errors import RunFailedError
from undrift.engines.batched import in_lockstep

log = logging.getLogger("undrift")

RUN_ID = 1
FIRST_NODE_ID = SUPERLINK_NODE_ID + 1
IDLE_WORKER_SECONDS = 600
CHUNKS_A_WORKER = 4

Letter = tuple[Message, Context]
Delivered = tuple[list[Letter], set[str]]
"""The replies, and why any clients could not be batched."""


class LocalGrid(Grid):
    """Delivers every message to the ClientApp. Nothing is ever late, so timeouts do not apply."""

    def __init__(
        self, node_configs: Sequence[Mapping[str, Any]], workers: int = 1, is_batched: bool = False
    ) -> None:
        _assume_identity()
        self._is_batched, self._noted = is_batched, set[str]()
        self._workers = min(workers, len(node_configs))
        self.is_simulation = node_configs == simulated_nodes(len(node_configs))
        self._run = Run.create_empty(RUN_ID)
        self._message_ids = itertools.count()
        self._pending: dict[str, Message] = {}
        self.contexts = {
            node: Context(RUN_ID, node, dict(config), RecordDict(), {})
            for node, config in enumerate(node_configs, start=FIRST_NODE_ID)
        }

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self.contexts.keys()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {str(next(self._message_ids)): message for message in messages}
        for message_id, message in pushed.items():
            vars(message.metadata)["_message_id"] = message_id  # as Flower's own grids do
        self._pending |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        messages = [self._pending.pop(message_id) for message_id in message_ids]
        contexts = [self.contexts[message.metadata.dst_node_id] for message in messages]
        # A message outside the rounds is answered sooner than it is carried to a worker.
        letters = [*zip(messages, contexts, strict=True)]
        if self._workers == 1 or messages[0].metadata.message_type == MessageType.QUERY:
            outcomes, reasons = _deliver_all(letters, self._is_batched)
        else:
            outcomes, reasons = _deliver_in_pool(letters, self._is_batched, self._workers)
        for reason in sorted(reasons - self._noted):
            log.warning("engine=batched trains clients one at a time where %s", reason)
        self._noted |= reasons
        self.contexts.update((context.node_id, context) for _, context in outcomes)
        return [reply for reply, _ in outcomes]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))


def simulated_nodes(clients: int) -> list[dict[str, Any]]:
    return [{"partition-id": client, "num-partitions": clients} for client in range(clients)]


def _deliver_in_pool(letters: list[Letter], is_batched: bool, workers: int) -> Delivered:
    # Reused by a multirun's next job, so PyTorch is imported once for each worker.
    pool = loky.get_reusable_executor(
        workers,
        timeout=IDLE_WORKER_SECONDS,
        initializer=start_worker,
        initargs=(os.getpid(),),
        # loky takes 300 MB of growth for a leak and restarts the worker, but data take that.
        env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"},
    )
    deliver = functools.partial(_deliver_from, sys.path, is_batched)
    # A chunk's messages share one pickled copy of the model.
    size = math.ceil(len(letters) / (workers * (1 if is_batched else CHUNKS_A_WORKER)))
    try:
        parts = [*pool.map(deliver, (letters[n : n + size] for n in range(0, len(letters), size)))]
        return [each for part, _ in parts for each in part], {r for _, why in parts for r in why}
    except loky.BrokenProcessPool:
        raise RunFailedError("a worker process died, perhaps for lack of memory") from None
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise


def _deliver_from(import_path: list[str], is_batched: bool, letters: list[Letter]) -> Delivered:
    sys.path[:] = import_path  # a user's folder may have joined it since the worker started
    return _deliver_all(letters, is_batched)


def _deliver_all(letters: list[Letter], is_batched: bool) -> Delivered:
    if is_batched:
        return in_lockstep([functools.partial(_deliver, *letter) for letter in letters])
    return [_deliver(*letter) for letter in letters], set()


def _deliver(message: Message, context: Context) -> tuple[Message, Context]:
    try:
        return app(message, context), context
    except Exception as error:
        traceback.print_exc()  # unforeseen, so most likely a fault in a strategy's own code
        failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
        return Message(failure, reply_to=message), context


def start_worker(parent: int) -> None:
    _assume_identity()

    if (gpus := torch.cuda.device_count()) > 1:  # workers are named LokyProcess-1, -2 and so on
        torch.cuda.set_device(
            int(re.split("[-:]", multiprocessing.current_process().name)[-1]) % gpus
        )
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _assume_identity() -> None:
    """Flower builds no Message outside its own runtimes without this."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, SUPERLINK_NODE_ID
