"""A simulated client's round as a plain call: what the ClientApp does, less the encoding."""

from collections.abc import Mapping

from flwr.app import Error
from flwr.common import Code, FitRes, Scalar, Status

from client_app.app import FORESEEN, refusal_for
from client_app.joined_run import JoinedRun
from client_app.node import Node
from conf.errors import plain_memory_errors
from strategies.runtime.client_runtime import train_round
from strategies.transport.direct import Call
from strategies.transport.wire import Unpacked, copied, from_parameters


def answer(call: Call, node_config: Mapping[str, Scalar]) -> FitRes | Error:
    """Arrays are copied in both directions, so neither side can change the other's."""
    node = Node.from_config({**node_config, "partition-id": call.invitation.client})
    try:
        with plain_memory_errors():
            client = JoinedRun.invited(node, call.invitation).client()
            received = copied(from_parameters(call.instruction.parameters))
            sent, metrics = train_round(client, received, call.instruction.config)
    except FORESEEN as error:
        return Error(int(refusal_for(error)), str(error))
    return FitRes(Status(Code.OK, ""), Unpacked(sent), len(client.context.examples), metrics)
