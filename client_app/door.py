"""The one way by which an answer leaves: check the query, compute, withhold, and send."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import (
    Code,
    EvaluateIns,
    FitIns,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from client_app.joined_run import JoinedRun
from client_app.node import Node
from client_app.surveyed import Surveyed
from conf.errors import BadInputError
from conf.schema import Config
from conf.schema.egress import Form
from strategies.base.client import Client
from strategies.queries import answers
from strategies.queries.base import Query, Site
from strategies.queries.suppression import support_of, withheld
from strategies.queries.table import Table
from strategies.runtime.client_runtime import open_message
from strategies.transport.flower import compat
from strategies.transport.protocol import Invitation, Join
from strategies.transport.wire import unpack
from task.data.examples import Examples
from task.data.signature import Signature
from task.files import Arrays
from task.loading.data import Data
from task.models.weights import Weights
from task.training.batch import Batch
from task.training.trainer import Trainer

ORDERS: dict[str, str] = {
    MessageType.TRAIN: "fitins.config",
    MessageType.EVALUATE: "evaluateins.config",
}


def orders_in(message: Message) -> Mapping[str, Any]:
    return message.content.config_records.get(ORDERS.get(message.metadata.message_type, ""), {})


def reply_to(message: Message, context: Context, join: Join) -> Message:
    """A query in a training message is a step of SecAgg+, whose mod masks what this returns."""
    is_masked = message.metadata.message_type == MessageType.TRAIN
    read = compat.recorddict_to_fitins if is_masked else compat.recorddict_to_evaluateins
    asked, node = read(message.content, True), Node.of(context)
    query = answers.query_in(asked.config)
    form = query.form(join.config.egress, bool(node.state))
    if not form or (form is Form.MASKED and not is_masked):
        raise BadInputError(f"the run's privacy settings forbid sending {query.describe()}")
    answer = release(query, _Site(node, join, context.state, asked, is_masked), asked.config)
    if not is_masked:
        result = compat.evaluateres_to_recorddict(answers.as_result(answer))
        return Message(result, reply_to=message)
    vector = answers.packing(query, asked.config).vector(answer)
    masked = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([vector]), 1, {})
    return Message(compat.fitres_to_recorddict(masked, False), reply_to=message)


def release(query: Query, site: Site, orders: Mapping[str, Any]) -> Arrays:
    """Return what may leave. Only an answer in the clear says which of its zeros are withheld."""
    if answers.SUPPORT in orders:
        return _support(query, site)
    if site.is_masked and answers.POOLED in orders:
        flags = unpack(orders[answers.POOLED])
    else:
        flags = withheld(query, support_of(query, site)) if site.min_rows > 1 else {}
        if (flags and query.is_whole) or (site.min_rows > 1 and query.needs_masking(site)):
            flags = dict.fromkeys(query.shapes(), np.array(True))
    answer = answers.as_arrays(query.compute(site))
    for name in answer.keys() - query.shapes().keys():  # it has no support, so it stays
        answer[name] = np.zeros(0)
    for name in flags.keys() & answer.keys():
        is_out = np.broadcast_to(flags[name], answer[name].shape)
        answer[name] = np.where(is_out, 0.0, answer[name])
        if not site.is_masked:
            answer[answers.WITHHELD + name] = is_out
    return answer


def _support(query: Query, site: Site) -> Arrays:
    """Unmasked, it tells only what an answer would: which values are withheld."""
    found = support_of(query, site)
    found = found if site.is_masked else withheld(query, found)
    shapes = answers.as_tuples(query.support_shapes())
    told = {name: np.broadcast_to(found.get(name, 0.0), shapes[name]) for name in shapes}
    if site.is_masked:
        return told
    return told | {answers.NEEDS_MASKING: np.array(site.min_rows > 1 and query.needs_masking(site))}


@dataclass
class _Site:
    _node: Node
    _join: Join
    _state: RecordDict
    _asked: FitIns | EvaluateIns
    is_masked: bool

    @functools.cached_property
    def _run(self) -> JoinedRun | Surveyed:
        if self._join.survey:
            return Surveyed.of(self._node, self._join, self._state)
        return JoinedRun.of(self._node, self._state)

    @functools.cached_property
    def _opened(self) -> tuple[Client, Mapping[str, Any]]:
        client, arrays = self._run.client(), parameters_to_ndarrays(self._asked.parameters)
        return client, open_message(client, arrays, self._asked.config)

    @property
    def client(self) -> Client:
        return self._opened[0]

    @property
    def instructions(self) -> Mapping[str, Any]:
        return self._opened[1]

    @functools.cached_property
    def weights(self) -> Weights:
        return self.client.context.with_kept(Weights.from_sections(self.client.received))

    @property
    def config(self) -> Config:
        return self._join.config

    @property
    def signature(self) -> Signature:
        if self._join.survey == "own":
            return self._node.within(self.config).signature(self.config)
        return self._join.signature

    @functools.cached_property
    def min_rows(self) -> int:
        return self._node.within(self.config).threshold(self.config)

    @property
    def is_real(self) -> bool:
        return bool(self._node.state)

    @property
    def name(self) -> str:
        return self._node.name or str(self._node.client)

    @property
    def has_budget(self) -> bool:
        return bool(self._node.policy and self._node.policy.max_epsilon)

    @property
    def has_own_data(self) -> bool:
        return self._run.has_own_data

    @property
    def trainer(self) -> Trainer:
        return self._run.trainer

    @property
    def data(self) -> Data:
        return self._run.data

    @property
    def examples(self) -> Examples:
        return self._run.rows()[0]

    @property
    def held_out(self) -> Mapping[str, Examples]:
        return self._run.rows()[1]

    @property
    def split_sizes(self) -> tuple[int, int, int]:
        if self.has_own_data:
            return self.data.split_sizes
        return len(self.examples), len(self.held_out["val"]), len(self.held_out["test"])

    def batches(self, examples: Examples | None = None) -> Iterator[Batch]:
        rows = self.examples if examples is None else examples
        return self.trainer.batches(self.weights, rows) if len(rows) else iter(())

    def table(self, rows: Literal["train", "val", "test", "all"] = "train") -> Table:
        parts = self._run.rows_as_read()
        chosen = [*parts.values()] if rows == "all" else [parts[rows]]
        return Table.of(chosen, self.data.raw.signature, self.signature)

    def with_signature(self, signature: Signature) -> "_Site":
        """Return the site as a model of other sites reads it, with their categories and scaling."""
        join = self._join.model_copy(update={"signature": signature, "class_counts": []})
        state = Invitation.from_record(self._state)._replace(json=join.as_text()).to_record()
        if "init" in self._state["Join"]:
            state.config_records["Join"]["init"] = True
        return replace(self, _join=join, _state=state)

    def names(self) -> list[str]:
        if not self._join.awaits_names:
            raise BadInputError("the run's labels and categories are agreed already")
        return self._node.within(self.config).names(self.config)
