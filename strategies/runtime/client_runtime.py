"""The NumPyClient behind every algorithm's client. Flower's types and the stored state end here."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from strategies.base.context import ClientContext, Instructions
from strategies.base.replies import Role, with_plain_names
from strategies.parts.chain import Round
from strategies.parts.sharing import Sharing
from strategies.runtime import state
from strategies.transport import keys
from strategies.transport.wire import pack_array, unpack, unpack_config
from task.files import Arrays, State
from task.training.trainer import Turn

if TYPE_CHECKING:
    from strategies.base.client import Client


class ClientRuntime(NumPyClient):
    shares_buffers: ClassVar[bool] = True
    """False for an algorithm that sends no model at all."""

    context: ClientContext
    state: State
    """Arrays, `Weights` and scalars kept between rounds. Empty until the client first sets any."""
    received: Arrays
    """The global weights' sections, or the strategy's `download`."""
    turn: Turn

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        context, packed = self.context, parameters[0].tobytes()
        if context.noise_source:
            context.noise_source.hear(context.client, packed, config)
        sent, metrics = train_round(cast("Client", self), unpack(packed), config)
        if keys.MASKED in sent:
            return [sent[keys.MASKED]], int(config[keys.MASKING_WEIGHT]), metrics
        return [pack_array(sent)], len(context.examples), metrics


def train_round(
    client: "Client", received: Arrays, config: Mapping[str, Scalar]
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
    client: "Client", parameters: NDArrays, config: Mapping[str, Scalar]
) -> Instructions:
    """Take in a message, and load the state that it names."""
    return _take_in(client, unpack(parameters[0].tobytes()), config)


def _take_in(client: "Client", received: Arrays, config: Mapping[str, Scalar]) -> Instructions:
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


def _take_turn(
    client: "Client", instructions: Instructions, orders: Mapping[str, Scalar]
) -> Arrays:
    context, start = client.context, client.own_start(instructions)
    round_ = Round(client.turn.round, context.groups.shared.of(start), orders)
    context.examples = context.chain.prepare(context.examples, context.trainer.objective, round_)
    correction = client.correction(instructions)
    context.has_later_hooks = _overrides(type(client), "train", "local_round", "report", "settle")
    trained = client.local_round(start, correction)
    report = trained.weights.sections() if client.shares_buffers else {}
    report.pop("trainable", None)
    given = client.report(start, trained, instructions)
    report |= {name: _typed(value, context.roles.get(name)) for name, value in given.items()}
    report |= {keys.LOSS: np.array(trained.loss), keys.EXAMPLES: np.array(trained.examples)}
    if "loss" in context.roles:  # in the first release, declaring it was enough
        report.setdefault("loss", report[keys.LOSS])
    context.keep(trained.weights)
    sent, decoded = context.chain.encode(report, round_, context.client, context.runtime_state)
    for part in context.chain.parts:
        if isinstance(part, Sharing):
            decoded = dict(part.widened(decoded))
    client.settle(dict(with_plain_names(decoded)))
    return sent


@functools.cache
def _overrides(kind: type, *hooks: str) -> bool:
    return any(sum(hook in vars(base) for base in kind.__mro__) > 1 for hook in hooks)


def _typed(value: Any, role: Role | None) -> np.ndarray:
    value = value.detach().cpu() if hasattr(value, "detach") else value
    if role is None:
        return np.asarray(value)
    return np.asarray(value, np.float64 if role is Role.STATISTIC else np.float32)
