"""A node that has joined a run: its data, its model, its state and its strategy's client."""

import functools
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from flwr.app import RecordDict

from client_app.node import Node
from conf.errors import BadInputError
from conf.schema import Config, Settings
from strategies.base.client import Client
from strategies.base.strategy import Strategy
from strategies.parts.sharing import groups_of
from strategies.privacy.ledger import LEDGER, Ledger
from strategies.privacy.noise_source import NoiseSource
from strategies.privacy.terms import Terms, has_noised_scores
from strategies.runtime.client_runtime import context_for
from strategies.runtime.lookup import find_strategy
from strategies.transport.protocol import Invitation, Join
from strategies.transport.state_store import StateStore
from task.data.examples import Examples
from task.export import INITIAL, Outcome, export_model, initial_tensors
from task.files import KEY_FILE, write_atomically
from task.loading.data import Data
from task.loading.pooling import load_all
from task.loading.shares import SPLITS, Shares
from task.models.groups import Groups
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

    @property
    def trainer(self) -> Trainer:
        return self._run.trainer

    @property
    def data(self) -> Data:
        return self._holding.shares.data

    @property
    def has_own_data(self) -> bool:
        return self._holding.is_own

    def rows(self) -> tuple[Examples, Mapping[str, Examples]]:
        """Return its training rows, and those that it holds out."""
        if self.has_own_data:
            return self.data.train, self.data.held_out
        return self._holding.shares.of(self.part)

    def rows_as_read(self) -> dict[str, Examples]:
        shares, read = self._holding.shares, self.data.raw.splits
        if self.has_own_data:
            return {split: read[split] for split in ("train", *SPLITS)}
        if len(read["train"]) != len(self.data.train):
            raise BadInputError("only sites with their own files can be asked about these columns")
        parts = {"train": shares.train, **shares.held_out}
        return {split: read[split].select(rows[self.part]) for split, rows in parts.items()}

    def client(self) -> Client:
        run, (examples, held_out) = self._run, self.rows()
        if self.has_own_data:
            examples = self.data.for_updates_of(run.trainer.model)
        context = context_for(
            self.node.client,
            self.config,
            run.strategy.sends,
            run.trainer,
            run.groups,
            examples,
            self.store,
        )
        context.held_out = held_out
        if self.config.egress.has_ledger:
            rows = self.data.split_sizes[0] if self.has_own_data else len(examples)
            context.noise_source = self._noise_source(rows)
        return run.strategy.client(context, run.settings)

    def _noise_source(self, rows: int) -> NoiseSource:
        node, join, privacy = self.node, self._run.join, self.config.privacy
        has_scores = has_noised_scores(
            privacy, self.trainer.objective, bool(node.state and node.data)
        )
        return NoiseSource(
            privacy,
            Terms.of(privacy, self.config.local, rows, has_scores),
            node.ledger or Ledger(self.store.folder / LEDGER),
            join.run_id,
            None if node.state else (_home(node, join) / KEY_FILE).read_bytes(),
            node.shares_scores,
            rows,
        )

    def discard(self) -> None:
        """Remove what a study's trial has left, but never a run that has left a model."""
        if not ((home := _home(self.node, self._run.join)) / "model").exists():
            shutil.rmtree(home, ignore_errors=True)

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
    if join.survey:
        raise BadInputError("a survey has no model")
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
        Shares(data, config.partition, config.clients or 1, config.seed), node.has_own_data
    )
