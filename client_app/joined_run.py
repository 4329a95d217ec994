"""A node as a member of one run: its data, its model, its state and its strategy's client."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from flwr.app import RecordDict
from flwr.common import EvaluateIns

from client_app.door import answer_of
from client_app.node import Node
from conf.errors import BadInputError
from conf.schema import Config, Settings, schema_of
from strategies.base.client import Client
from strategies.base.strategy import Strategy
from strategies.parts.sharing import groups_of
from strategies.privacy.ledger import LEDGER, Ledger
from strategies.privacy.noise_source import NoiseSource
from strategies.privacy.terms import Terms, has_noised_scores
from strategies.runtime import masked_scores
from strategies.runtime.client_runtime import context_for
from strategies.runtime.lookup import find_strategy
from strategies.runtime.self_scoring import IS_NEW
from strategies.transport.protocol import Invitation, Join
from strategies.transport.state_store import StateStore
from task.export import INITIAL, Outcome, export_model, initial_tensors
from task.files import KEY_FILE, Arrays, write_atomically
from task.loading.pooling import load_all
from task.loading.shares import Shares
from task.models.groups import Groups
from task.objectives.base import Objective
from task.training.trainer import Trainer

_OTHER_DATA = "its data differ from those that the run began with"


@dataclass(frozen=True)
class _Holding:
    shares: Shares
    is_own: bool
    """Whether the data are all this node's, and not one set that a simulation divides."""


@dataclass(frozen=True)
class _Prepared:
    join: Join
    strategy: type[Strategy]
    settings: Settings
    trainer: Trainer
    groups: Groups
    holdings: dict[tuple[str | None, str], _Holding] = field(default_factory=dict)
    """By the node's own path, and the fingerprint."""


@dataclass(frozen=True)
class JoinedRun:
    node: Node
    part: int
    _run: _Prepared
    _holding: _Holding

    @classmethod
    def of(cls, node: Node, content: RecordDict) -> Self:
        """Raises whatever would stop this node in a round. `content` holds a `Join`."""
        invitation = Invitation.from_record(content)
        if "init" in content and node.state:
            weights = content.array_records["init"].to_numpy_ndarrays()[0].tobytes()
            write_atomically(_home(node, Join.from_record(content)) / INITIAL, weights)
        return cls.invited(node, invitation, has_init="init" in content["Join"])

    @classmethod
    def invited(cls, node: Node, invitation: Invitation, has_init: bool = False) -> Self:
        run = _prepare(
            invitation.json,
            replace(
                node,
                client=0,
                data=None,
                name=None,
                ledger=None,
                state=node.state if has_init else None,
            ),
        )
        key = (node.data, invitation.data)
        if key not in run.holdings:
            holding = _load(node, run.join)
            held = holding.shares.data if holding.is_own else holding.shares
            if held.fingerprint != invitation.data:
                raise BadInputError(_OTHER_DATA)
            run.holdings[key] = holding
        return cls(node, invitation.part, run, run.holdings[key])

    @property
    def config(self) -> Config:
        return self._run.join.config

    @property
    def store(self) -> StateStore:
        return StateStore.of(_home(self.node, self._run.join), self.node.client)

    def client(self) -> Client:
        run, shares, is_own = self._run, self._holding.shares, self._holding.is_own
        examples, held_out = (
            (shares.data.train, shares.data.held_out) if is_own else shares.of(self.part)
        )
        context = context_for(
            self.node.client,
            self.config,
            run.strategy.sends,
            run.trainer,
            run.groups,
            examples,
            self.store,
        )
        privacy, context.held_out = self.config.privacy, held_out
        context.is_silent = is_own and (
            privacy.secure_aggregation or privacy.withholds_scores(bool(self.node.state))
        )
        context.noise_source = self._noise_source(len(examples)) if privacy.hides_records else None
        return run.strategy.client(context, run.settings)

    @property
    def objective(self) -> Objective:
        return self._run.trainer.objective

    def masked_scores(self, query: EvaluateIns) -> Arrays:
        """Return its share of the sum of all sites' scores. It must not leave unmasked."""
        (client := self.client()).context.is_silent = False
        answer = answer_of(client, query)
        masked_scores.keep_own_scores(self.store, self.objective, answer)
        is_new = bool(query.config.get(IS_NEW))
        return masked_scores.summand(answer, is_new, self.config.personal.new_clients)

    def _noise_source(self, rows: int) -> NoiseSource:
        node, join, privacy = self.node, self._run.join, self.config.privacy
        has_scores = has_noised_scores(privacy, self.objective, bool(node.state and node.data))
        return NoiseSource(
            privacy,
            Terms.of(privacy, self.config.local, rows, has_scores),
            node.ledger or Ledger(self.store.folder / LEDGER),
            join.run_id,
            None if node.state else (_home(node, join) / KEY_FILE).read_bytes(),
            node.shares_scores,
        )

    def statistics(self, centres: np.ndarray) -> Arrays:
        """Return its label and category counts, and its columns' moments around `centres`."""
        data, count = self._holding.shares.data, self._run.trainer.objective.label_counts
        labels = {"train": count(data.train.labels), "test": count(data.test.labels)}
        if schema_of(self.config.task):
            return {"moments": np.zeros((3, 0)), **labels}
        return data.sums(self._run.join.signature, centres) | labels

    def keep_model(self, last_round: int, outcome: Outcome) -> None:
        """Leave the site the global model, and its own predictor if it has one."""
        run, own = self._run, self.store.predictor(max(1, last_round))
        if own is None and run.strategy.client.is_personal and len(self.client().context.examples):
            raise BadInputError("it missed the last evaluation, which makes its own predictor")
        export_model(
            _home(self.node, run.join) / "model",
            replace(outcome, predictor=own or outcome.predictor),
            run.trainer,
            self.config,
            run.join.signature,
            self._holding.shares.data.tokenizer,
            () if own else run.groups.kept.names,
        )


# A simulation's worker serves many clients in turn, and they all share this.
@functools.lru_cache(maxsize=1)
def _prepare(text: str, node: Node) -> _Prepared:
    join = Join.model_validate_json(text)
    if join.awaits_names:
        raise BadInputError("the run's labels and categories are not agreed yet")
    config = node.with_own_paths(join.config)
    strategy, settings = find_strategy(config)
    tensors = initial_tensors(_home(node, join), config)
    device = node.device or config.device
    trainer = Trainer.for_run(
        config.training, join.signature, device, join.class_counts, tensors=tensors
    )
    groups = groups_of(strategy.parameter_groups, config.local.own_buffers, trainer.layout)
    return _Prepared(join, strategy, settings, trainer, groups)


def forget_runs() -> None:
    """Free the model and the data."""
    _prepare.cache_clear()


def _home(node: Node, join: Join) -> Path:
    return Path(node.state, join.run_id) if node.state else Path(str(join.config.out))


def _load(node: Node, join: Join) -> _Holding:
    node = node.within(join.config)
    config = node.with_own_paths(join.config)
    try:
        data = load_all(node.data_settings(join.config), join.signature)
    except KeyError:  # a label or column that the run does not know
        raise BadInputError(_OTHER_DATA) from None
    return _Holding(
        Shares(data, config.partition, config.clients or 1, config.seed), bool(node.data)
    )
