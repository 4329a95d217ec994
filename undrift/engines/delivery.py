"""Hand the local engine's messages to the ClientApp."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from flwr.app import Context, Error, Message
from flwr.common import FitRes, Scalar
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from client_app import direct
from client_app.app import app
from strategies.transport.direct import Call
from undrift.engines.batched import run_interleaved

RUN_ID = 1

Reply = TypeVar("Reply")
Job = Callable[[], Reply]
"""Hands one node its message."""
Delivered = tuple[list[Reply], set[str]]
"""The replies, and why any clients could not be batched."""


def deliver_all(jobs: Sequence[Job[Reply]], is_batched: bool) -> Delivered[Reply]:
    return run_interleaved(jobs) if is_batched else ([job() for job in jobs], set())


def deliver_message(message: Message, context: Context) -> tuple[Message, Context]:
    try:
        return app(message, context), context
    except Exception as error:
        return Message(_unforeseen(error), reply_to=message), context


def deliver_call(call: Call, node_config: Mapping[str, Scalar]) -> FitRes | Error:
    try:
        return direct.answer(call, node_config)
    except Exception as error:
        return _unforeseen(error)


def _unforeseen(error: Exception) -> Error:
    traceback.print_exception(error)  # most likely a fault in a strategy's own code
    return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))


def assume_identity() -> None:
    """Flower builds no Message outside its own runtimes without this."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, SUPERLINK_NODE_ID
