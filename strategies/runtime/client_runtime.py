"""Take a `Client` through a message: load its state, call its hooks, and encode its report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.common import NDArrays, Scalar

from conf.schema import Config
from strategies.base.client import Client
from strategies.base.context import ClientContext, Fitted, Instructions
from strategies.base.replies import Role, with_plain_names
from strategies.parts.assembly import assemble
from strategies.parts.chain import Round
from strategies.parts.sharing import Sharing
from strategies.runtime import state
from strategies.runtime.overrides import overrides
from strategies.transport import keys
from strategies.transport.state_store import StateStore
from strategies.transport.wire import pack_array, unpack, unpack_config
from task.data.examples import Examples
from task.files import Arrays
from task.models.groups import Groups
from task.training.trainer import Trainer, Turn


def context_for(
    client: int,
    config: Config,
    roles: Mapping[str, Role],
    trainer: Trainer,
    groups: Groups,
    examples: Examples,
    store: StateStore,
) -> ClientContext:
    return ClientContext(client, config, roles, trainer, groups, examples, store, _fit)


def _fit(client: Client, parameters: NDArrays, config: dict[str, Scalar]) -> Fitted:
    context, packed = client.context, parameters[0].tobytes()
    if context.noise_source:
        context.noise_source.hear(context.client, packed, config)
    sent, metrics = train_round(client, unpack(packed), config)
    if keys.MASKED in sent:
        return [sent[keys.MASKED]], int(config[keys.MASKING_WEIGHT]), metrics
    told = context.noise_source and context.noise_source.rows
    return [pack_array(sent)], told or len(context.examples), metrics


def train_round(
    client: Client, received: Arrays, config: Mapping[str, Scalar]
) -> tuple[Arrays, dict[str, Scalar]]:
    """Return the encoded report and the reply's metrics, once the new state is stored."""
    context, instructions = client.context, _take_in(client, received, config)
    context.store.prune(accepted=int(config[keys.VERSION]), before=client.turn.round)
    with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
        sent = _take_turn(client, instructions, config)
    if stored := state.joined(client.state, context.runtime_state):
        context.store.save(client.turn.round, stored)
    metrics: dict[str, Scalar] = {"saved": bool(stored)}
    if context.noise_source:
        metrics[keys.STEPS] = context.noise_source.count("steps")
    return sent, metrics


def open_message(
    client: Client, parameters: NDArrays, config: Mapping[str, Scalar]
) -> Instructions:
    """Take in a message, and load the state that it names."""
    return _take_in(client, unpack(parameters[0].tobytes()), config)


def _take_in(client: Client, received: Arrays, config: Mapping[str, Scalar]) -> Instructions:
    context, work = client.context, float(config.get(keys.WORK, 1))
    client.turn = Turn(context.seed, int(config[keys.ROUND]), context.client, work)
    client.received = received
    for field, initial in context.trainer.initial._asdict().items():
        if context.groups.kept and field in received:
            received[field] = context.groups.unkept.put(initial, received[field], field)
    stored = context.store.load(int(config[keys.VERSION]))
    client.state, context.runtime_state = state.parted(stored)
    # The algorithm's own instructions may take any of these names.
    given = {"round": client.turn.round, "state": config[keys.VERSION], "work": work}
    given["is_new"] = config.get(keys.IS_NEW, False)
    return given | unpack_config({k: v for k, v in config.items() if not k.startswith(keys.PREFIX)})


def _take_turn(client: Client, instructions: Instructions, orders: Mapping[str, Scalar]) -> Arrays:
    context, start = client.context, client.own_start(instructions)
    round_ = Round(client.turn.round, context.groups.shared.of(start), orders)
    chain = assemble(context.config, context.roles, context.groups, context.trainer.initial)
    context.examples = chain.prepare(context.examples, context.trainer.objective, round_)
    correction = client.correction(instructions)
    context.has_later_hooks = overrides(type(client), "train", "local_round", "report", "settle")
    trained = client.local_round(start, correction)
    report = trained.weights.sections() if client.shares_buffers else {}
    report.pop("trainable", None)
    given = client.report(start, trained, instructions)
    report |= {name: _typed(value, context.roles.get(name)) for name, value in given.items()}
    report |= {keys.LOSS: np.array(trained.loss), keys.EXAMPLES: np.array(trained.examples)}
    context.keep(trained.weights)
    sent, decoded = chain.encode(report, round_, context.client, context.runtime_state)
    for part in chain.parts:
        if isinstance(part, Sharing):
            decoded = dict(part.widened(decoded))
    client.settle(dict(with_plain_names(decoded)))
    return sent


def _typed(value: Any, role: Role | None) -> np.ndarray:
    value = value.detach().cpu() if hasattr(value, "detach") else value
    if role is None:
        return np.asarray(value)
    return np.asarray(value, np.float64 if role is Role.STATISTIC else np.float32)
