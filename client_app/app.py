"""The ClientApp. Mods answer the messages around the rounds, and the strategy's client trains."""

import functools
import logging

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from client_app.member import Member
from client_app.node import Node
from conf.errors import BadInputError
from strategies.protocol import Close, Hello, Join, Refusal, code_digest, text_of
from strategies.state_store import StateLostError
from strategies.wire import unpack
from task.predictor import Predictor

_read_hello = functools.lru_cache(maxsize=1)(Hello.model_validate_json)


def client_fn(context: Context) -> Client:
    return Member.of(Node.of(context), context.state).client().to_client()


def plain_errors_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Turn a foreseen failure into a reply that the server can act on."""
    try:
        return call_next(message, context)
    except StateLostError as error:
        code, reason = Refusal.STATE_LOST, str(error)
    except BadInputError as error:
        code, reason = Refusal.BAD_INPUT, str(error)
        if "data" in context.node_config:
            logging.getLogger("flwr").error(error.with_notes())
    except OSError as error:
        code, reason = Refusal.FAILED, str(error)
    who = context.node_config.get("partition-id", f"on node {context.node_id}")
    return Message(Error(int(code), f"client {who}: {reason}"), reply_to=message)


def membership_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer hello, join and close, and let only a node that has joined train.

    The run's settings are all that `context.state` holds. A restart empties it, which makes the
    server check the node's code and data again.
    """
    content, node = message.content, Node.of(context)
    if Hello.is_in(content):
        theirs = content.config_records["Hello"]["code"]
        if theirs != code_digest():
            raise BadInputError(
                f"its code version ({code_digest()}) differs from the server's ({theirs!s})"
            )
        answer = node.introduce(_read_hello(text_of(Hello, content)).config)
        return Message(answer.to_record(), reply_to=message)
    if Join.is_in(content):
        Member.of(node, content)
        context.state["Join"] = content["Join"]
    elif not Join.is_in(context.state):
        return Message(Error(int(Refusal.NOT_JOINED), "it has restarted"), reply_to=message)
    elif message.metadata.message_type == MessageType.QUERY:
        _close(Member.of(node, context.state), content)
    else:
        return call_next(message, context)
    return Message(RecordDict(), reply_to=message)


def masking_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Under secure aggregation, let no report leave unmasked."""
    if Member.of(Node.of(context), context.state).config.privacy.secure_aggregation:
        return secaggplus_mod(message, context, call_next)
    return call_next(message, context)


def _close(member: Member, content: RecordDict) -> None:
    close = Close.from_record(content)
    member.store.prune(close.accepted, before=close.round + 1)
    if member.node.state:
        packed = content.array_records["weights"].to_numpy_ndarrays()[0]
        member.keep_model(close.round, Predictor.from_sections(unpack(packed)))


app = ClientApp(client_fn=client_fn, mods=[plain_errors_mod, membership_mod, masking_mod])
