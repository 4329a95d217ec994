"""The ClientApp. Mods answer the messages around the rounds, and the strategy's client trains."""

import functools
import logging
from collections.abc import Mapping
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateIns, FitRes, Status, ndarrays_to_parameters

from client_app.door import answer_of
from client_app.joined_run import JoinedRun
from client_app.node import Node
from conf.errors import BadInputError, RunFailedError, UndriftError
from conf.validation import who
from strategies.privacy.masking import use_strong_masks
from strategies.privacy.noise_source import OverBudgetError, spending_of
from strategies.queries import answers as queries
from strategies.runtime.masked_scores import packing_for
from strategies.transport import keys, sketch
from strategies.transport.flower import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    ClientAppCallable,
    Key,
    Stage,
    compat,
)
from strategies.transport.protocol import (
    KEYS_LOST,
    Close,
    Hello,
    Join,
    Refusal,
    code_digest,
    text_of,
)
from strategies.transport.state_store import StateLostError
from strategies.transport.wire import from_parameters, unpack
from task.export import Outcome
from task.files import Arrays
from task.objectives.base import Objective

FORESEEN = (UndriftError, OSError)

_read_hello = functools.lru_cache(maxsize=1)(Hello.model_validate_json)
_read_join = functools.lru_cache(maxsize=1)(Join.model_validate_json)


def client_fn(context: Context) -> Client:
    return JoinedRun.of(Node.of(context), context.state).client().to_client()


def plain_errors_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Turn a foreseen failure into a reply that the server can act on."""
    try:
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
    if join.config.privacy.hides_records and (ledger := Node.of(context).ledger):
        return Message(spending_of(ledger, join.run_id).to_record(), reply_to=message)
    return Message(RecordDict(), reply_to=message)


def masking_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Under secure aggregation, let no report leave unmasked."""
    if not _join_in(context.state).config.privacy.secure_aggregation:
        return call_next(message, context)
    step = message.content.config_records.get(RECORD_KEY_CONFIGS)
    if step and step.get(Key.STAGE) != Stage.SETUP and not context.state.get(RECORD_KEY_STATE):
        raise RunFailedError(KEYS_LOST)
    use_strong_masks(secaggplus_mod)
    return secaggplus_mod(message, context, call_next)


def query_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer the runtime's own queries, and turn the answer to a masked query into limbs."""
    content, is_masked = message.content, message.metadata.message_type == MessageType.TRAIN
    orders: Mapping[str, object] = content.config_records.get(
        "fitins.config" if is_masked else "evaluateins.config", {}
    )
    question = orders.get(keys.QUERY)
    if question is None:
        return call_next(message, context)
    join = _join_in(context.state)
    if not _may_answer(join, question, is_masked, bool(Node.of(context).state)):
        raise BadInputError(f"the run's privacy settings forbid this answer to '{question!s}'")
    given = (compat.recorddict_to_fitins if is_masked else compat.recorddict_to_evaluateins)(
        content, True
    )
    answer, objective = _answer(context, join, EvaluateIns(given.parameters, given.config))
    if not is_masked:
        result = queries.as_result(answer)
        return Message(compat.evaluateres_to_recorddict(result), reply_to=message)
    vector = packing_for(question, float(given.config[keys.MASKING_RANGE]), objective).vector(
        answer
    )
    masked = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([vector]), 1, {})
    return Message(compat.fitres_to_recorddict(masked, False), reply_to=message)


def _may_answer(join: Join, question: object, is_masked: bool, is_real: bool) -> bool:
    privacy = join.config.privacy
    if question == queries.NAMES:
        return is_masked and join.awaits_names and join.config.masks_names
    if question == queries.NOISED_SCORES:
        return privacy.hides_records and is_masked == privacy.secure_aggregation
    if question == queries.SCORES:
        return not is_masked or (
            privacy.secure_aggregation and not privacy.withholds_scores(is_real)
        )
    return privacy.masks_figures if is_masked else not privacy.is_on


def _answer(context: Context, join: Join, query: EvaluateIns) -> tuple[Arrays, Objective | None]:
    node, question = Node.of(context), query.config[keys.QUERY]
    if question == queries.NAMES:
        names = node.within(join.config).names(join.config)
        return {"names": sketch.sketch_of(names, int(query.config[keys.WIDTH]))}, None
    member = JoinedRun.of(node, context.state)
    if question == queries.STATISTICS:
        answer = member.statistics(from_parameters(query.parameters)["centres"])
    elif question == queries.SCORES and keys.MASKING_RANGE in query.config:
        answer = member.masked_scores(query)
    else:
        answer = answer_of(member.client(), query)
    return answer, member.objective


def refuse_other_code(note: ConfigRecord) -> None:
    if (theirs := note.get("code")) != code_digest():
        raise BadInputError(
            f"its code version ({code_digest()}) differs from the server's ({theirs!s:.20})"
        )


def _join_in(content: RecordDict) -> Join:
    return _read_join(text_of(Join, content))


def _join(context: Context, content: RecordDict) -> None:
    """In a simulation, the invitation may come with the node's first instruction."""
    invitation = cast(ConfigRecord, content["Join"])
    if not Node.of(context).state:
        context.node_config["partition-id"] = cast(int, invitation["client"])
    if not _join_in(content).awaits_names:
        JoinedRun.of(Node.of(context), content)
    context.state["Join"] = invitation


def _close(member: JoinedRun, content: RecordDict) -> None:
    close = Close.from_record(content)
    member.store.prune(close.accepted, before=close.round + 1)
    if member.node.state:
        packed = content.array_records["weights"].to_numpy_ndarrays()[0]
        member.keep_model(close.round, Outcome.from_sections(unpack(packed.tobytes())))


app = ClientApp(
    client_fn=client_fn, mods=[plain_errors_mod, membership_mod, masking_mod, query_mod]
)
