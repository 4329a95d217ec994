"""A node as a member of one run: its data, its model, its state and its strategy's client."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from client_app.node import Node
from conf.errors import BadInputError
from conf.schema import Config, Settings
from strategies.base.bench import Workbench
from strategies.base.client import Client
from strategies.base.lookup import find_strategy
from strategies.base.strategy import Strategy
from strategies.parts.sharing import groups_of
from strategies.transport.protocol import Join, text_of
from strategies.transport.state_store import StateStore
from task.data import features
from task.data.loading import load_data
from task.data.shares import Shares
from task.export import Outcome, export_model
from task.files import Arrays
from task.models.groups import Groups
from task.training.trainer import Trainer


@dataclass(frozen=True)
class _Prepared:
    join: Join
    strategy: type[Strategy]
    settings: Settings
    shares: Shares
    trainer: Trainer
    groups: Groups


@dataclass(frozen=True)
class Member:
    node: Node
    part: int
    _run: _Prepared

    @classmethod
    def of(cls, node: Node, content: RecordDict) -> Self:
        """Raises whatever would stop this node in a round. `content` holds a `Join`."""
        part = cast(int, cast(ConfigRecord, content["Join"])["part"])
        return cls(
            node, part, _prepare(text_of(Join, content), replace(node, client=0, state=None))
        )

    @property
    def config(self) -> Config:
        return self._run.join.config

    @property
    def store(self) -> StateStore:
        node = self.node
        root = Path(node.state, self._run.join.run_id) if node.state else str(self.config.out)
        return StateStore.of(root, node.client)

    def client(self) -> Client:
        run, data, is_own = self._run, self._run.shares.data, bool(self.node.data)
        examples, held_out = (data.train, data.held_out) if is_own else run.shares.of(self.part)
        bench = Workbench.of(
            self.node.client,
            self.config,
            run.strategy.sends,
            run.trainer,
            run.groups,
            examples,
            self.store,
        )
        bench.held_out, bench.is_silent = held_out, is_own and self.config.privacy.is_on
        return run.strategy.client(bench, run.settings)

    def statistics(self, centres: np.ndarray) -> Arrays:
        """Return its label counts, and the moments of its columns around `centres`."""
        data, agreed = self._run.shares.data, self._run.join.signature
        raw, count = data.raw.splits["train"], self._run.trainer.objective.label_counts
        own = data.raw.signature.columns
        cells = [features.aligned(raw.take().inputs, own, agreed.columns)] if own else []
        cells.append(raw.labels if agreed.targets else np.zeros((len(raw), 0)))
        moments = features.moments(np.hstack(cells), centres)
        for place, column in enumerate(agreed.columns):
            if column.categories is not None:  # whose codes mean nothing as numbers
                moments[1:, place] = 0
        return {
            "moments": moments,
            "train": count(data.train.labels),
            "test": count(data.test.labels),
        }

    def keep_model(self, last_round: int, outcome: Outcome) -> None:
        """Leave the site the global model, and its own predictor if it has one."""
        run, own = self._run, self.store.predictor(max(1, last_round))
        if own is None and run.strategy.client.is_personal and len(self.client().bench.examples):
            raise BadInputError("it missed the last evaluation, which makes its own predictor")
        export_model(
            Path(str(self.node.state), run.join.run_id, "model"),
            replace(outcome, predictor=own or outcome.predictor),
            run.trainer,
            self.config,
            run.join.signature,
            run.shares.data.tokenizer,
            () if own else run.groups.kept.names,
        )


# A simulation's worker serves many clients in turn, and they all share this.
@functools.lru_cache(maxsize=1)
def _prepare(text: str, node: Node) -> _Prepared:
    join = Join.model_validate_json(text)
    config = node.with_own_paths(join.config)
    strategy, settings = find_strategy(config)
    try:
        data = load_data(replace(config.data, is_site=bool(node.data)), join.signature)
    except KeyError:  # a label or column that the run does not know
        data = None
    if data is None or data.fingerprint != join.fingerprint:
        raise BadInputError("its data differ from those that the run began with")
    device = node.device or config.device
    trainer = Trainer.for_run(config.training, join.signature, device, join.class_counts)
    groups = groups_of(strategy.parameter_groups, config.local.own_buffers, trainer.layout)
    shares = Shares(data, config.partition, config.clients or 1, config.seed)
    return _Prepared(join, strategy, settings, shares, trainer, groups)
