"""The ClientApp. Mods answer the messages around the rounds, and the strategy's client trains."""

import functools
import logging
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from client_app import door
from client_app.joined_run import JoinedRun
from client_app.node import Node
from client_app.surveyed import Surveyed
from conf.errors import BadInputError, RunFailedError, UndriftError, plain_memory_errors
from conf.validation import who
from strategies.privacy.masking import use_strong_masks
from strategies.privacy.noise_source import OverBudgetError, spending_of
from strategies.transport import keys
from strategies.transport.flower import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    ClientAppCallable,
    Key,
    Stage,
)
from strategies.transport.protocol import (
    KEYS_LOST,
    Close,
    Hello,
    Join,
    Refusal,
    text_of,
)
from strategies.transport.state_store import StateLostError
from strategies.transport.versions import refuse_other_code
from strategies.transport.wire import unpack
from task.export import Outcome

FORESEEN = (UndriftError, OSError)

_read_hello = functools.lru_cache(maxsize=1)(Hello.model_validate_json)
_read_join = functools.lru_cache(maxsize=1)(Join.model_validate_json)


def client_fn(context: Context) -> Client:
    return JoinedRun.of(Node.of(context), context.state).client().to_client()


def plain_errors_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Turn a foreseen failure into a reply that the server can act on."""
    try:
        with plain_memory_errors():
            return call_next(message, context)
    except FORESEEN as error:
        code = refusal_for(error)
        is_shown = isinstance(error, UndriftError) and code != Refusal.STATE_LOST
        if is_shown and "data" in context.node_config:
            logging.getLogger("flwr").error(cast(UndriftError, error).with_notes())
        client = context.node_config.get("partition-id", f"on node {context.node_id}")
        sender = who(client, str(context.node_config.get("name", "")))
        return Message(Error(int(code), f"{sender}: {error}"), reply_to=message)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, StateLostError):
        return Refusal.STATE_LOST
    if isinstance(error, OverBudgetError):
        return Refusal.OVER_BUDGET
    return Refusal.BAD_INPUT if isinstance(error, BadInputError) else Refusal.FAILED


def membership_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer hello, join and close, and let only a node that has joined train.

    The run's settings are all that `context.state` holds. A restart empties it, which makes the
    server check the node's code and data again.
    """
    content, is_query = message.content, message.metadata.message_type == MessageType.QUERY
    if Hello.is_in(content):
        refuse_other_code(content.config_records["Hello"])
        config = _read_hello(text_of(Hello, content)).config
        node = Node.of(context).within(config)
        if node.name:
            context.node_config["name"] = node.name
        return Message(node.introduce(config).to_record(), reply_to=message)
    if Join.is_in(content):
        _join(context, content)
    elif not Join.is_in(context.state):
        return Message(Error(int(Refusal.NOT_JOINED), "it has restarted"), reply_to=message)
    if not is_query:
        return call_next(message, context)
    if Close.is_in(content):
        _close(JoinedRun.of(Node.of(context), context.state), content)
    join = _join_in(context.state)
    if join.config.egress.has_ledger and (ledger := Node.of(context).ledger):
        return Message(spending_of(ledger, join.run_id).to_record(), reply_to=message)
    return Message(RecordDict(), reply_to=message)


def masking_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Under secure aggregation, let no report leave unmasked. Any run may mask a query."""
    step = message.content.config_records.get(RECORD_KEY_CONFIGS)
    is_masked = _join_in(context.state).config.egress.is_masked
    if not (step or is_masked):
        if message.metadata.message_type == MessageType.TRAIN and keys.QUERY in door.orders_in(
            message
        ):
            raise BadInputError("a query came as training, but not as a step of secure aggregation")
        return call_next(message, context)
    if step and step.get(Key.STAGE) != Stage.SETUP and not context.state.get(RECORD_KEY_STATE):
        raise RunFailedError(KEYS_LOST)
    use_strong_masks(secaggplus_mod)
    return secaggplus_mod(message, context, call_next)


def query_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if keys.QUERY not in door.orders_in(message):
        return call_next(message, context)
    return door.reply_to(message, context, _join_in(context.state))


def _join_in(content: RecordDict) -> Join:
    return _read_join(text_of(Join, content))


def _join(context: Context, content: RecordDict) -> None:
    """In a simulation, the invitation may come with the node's first instruction."""
    invitation = cast(ConfigRecord, content["Join"])
    if not Node.of(context).state:
        context.node_config["partition-id"] = cast(int, invitation["client"])
    if (join := _join_in(content)).survey:
        Surveyed.of(Node.of(context), join, content)
    elif not join.awaits_names:
        JoinedRun.of(Node.of(context), content)
    context.state["Join"] = invitation


def _close(run: JoinedRun, content: RecordDict) -> None:
    close = Close.from_record(content)
    run.store.prune(close.accepted, before=close.round + 1)
    if run.node.state and "weights" not in content:
        run.discard()
    elif run.node.state:
        packed = content.array_records["weights"].to_numpy_ndarrays()[0]
        run.keep_model(close.round, Outcome.from_sections(unpack(packed.tobytes())))


app = ClientApp(
    client_fn=client_fn, mods=[plain_errors_mod, membership_mod, masking_mod, query_mod]
)
