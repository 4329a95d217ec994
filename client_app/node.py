"""A node's own settings, and the data and model that they give it in a run."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from flwr.app import Context

from conf.errors import BadInputError
from conf.schema import Config
from strategies.client import Client, Workbench
from strategies.lookup import find_strategy
from strategies.protocol import DataSummary, Introduction, Join
from strategies.state_store import StateStore
from task.data import Data, load_data
from task.devices import pick_device
from task.examples import Examples
from task.export import Exported, export_model
from task.predictor import Predictor
from task.shares import Shares
from task.trainer import Trainer


@dataclass(frozen=True)
class Node:
    """What the node config says. Nothing that the server sends overrides it."""

    client: int
    nodes: int | None
    data: str | None
    state: str | None
    device: str | None
    tokenizer: str | None
    pretrained: str | None

    @classmethod
    def of(cls, context: Context) -> Self:
        given = context.node_config
        client, nodes = given.get("partition-id"), given.get("num-partitions")
        if not isinstance(client, int) or client < 0 or not isinstance(nodes, int | None):
            raise BadInputError("its node config needs partition-id, a whole number from 0")
        if "data" in given and "state" not in given:
            raise BadInputError("its node config names data, so it must also name a state folder")
        keys = ("data", "state", "device", "tokenizer", "pretrained")
        return cls(client, nodes, *(str(given[key]) if key in given else None for key in keys))

    def introduce(self, config: Config) -> Introduction:
        pick_device(self.device or config.device)
        summary = None
        if self.state:
            Path(self.state).mkdir(parents=True, exist_ok=True)
        if self.data:
            summary = _summarise(load_data(self._with_own_paths(config)), config.privacy.is_on)
        return Introduction(
            client=self.client, nodes=self.nodes, is_site=bool(self.state), data=summary
        )

    def check(self, join: Join) -> None:
        """Raise now whatever would stop this node in a round."""
        find_strategy(join.config)
        self._prepared(join)

    def client_for(self, join: Join) -> Client:
        shares, trainer = self._prepared(join)
        data, (strategy, settings) = shares.data, find_strategy(join.config)
        examples, held_out = (data.train, data.held_out) if self.data else shares.of(join.part)
        is_silent = bool(self.data) and join.config.privacy.is_on
        bench = Workbench(
            self.client,
            join.config,
            strategy.sends,
            trainer,
            examples,
            self.store(join),
            held_out,
            is_silent,
        )
        return strategy.client(bench, settings)

    def store(self, join: Join) -> StateStore:
        root = Path(self.state, join.run_id) if self.state else Path(str(join.config.out))
        return StateStore(root / "clients" / str(self.client))

    def keep_model(self, join: Join, last_round: int, shared: Predictor) -> None:
        """Leave the site the global model, and its own predictor if it has one."""
        shares, trainer = self._prepared(join)
        trainer.layout.write(shared.models[0])
        own = self.store(join).predictor(max(1, last_round))
        exported = Exported(
            trainer.model,
            join.config,
            join.signature,
            shares.data.tokenizer,
            own or (shared if len(shared.models) > 1 else None),
            find_strategy(join.config)[0].has_global_model,
        )
        export_model(Path(str(self.state), join.run_id, "model"), exported)

    def _with_own_paths(self, config: Config) -> Config:
        task = {"path": self.data, "tokenizer": self.tokenizer or self.pretrained}
        changes = {}
        for group, own in (("task", task), ("model", {"pretrained": self.pretrained})):
            block = getattr(config, group)
            paths = {
                key: str(Path(path).absolute())
                for key, path in own.items()
                if path and hasattr(block, key)
            }
            changes[group] = block.model_copy(update=paths)
        return config.model_copy(update=changes)

    def _prepared(self, join: Join) -> tuple[Shares, Trainer]:
        run = join.model_copy(update={"config": self._with_own_paths(join.config), "part": 0})
        return _prepare(run.model_dump_json(), self.device or join.config.device)


def _summarise(data: Data, is_private: bool) -> DataSummary:
    """Under privacy, tell the names of labels, columns and categories, and only the row counts."""
    signature = data.signature
    if is_private:
        blank = {"count": 1, "mean": 0.0, "sd": 0.0}
        columns = {
            key: [column.model_copy(update=blank) for column in getattr(signature, key)]
            for key in ("columns", "targets")
        }
        signature = signature.model_copy(update=columns)
    classes = 0 if is_private else len(signature.classes)
    return DataSummary(
        signature=signature,
        label_counts=_label_counts(data.train, classes),
        test_label_counts=_label_counts(data.test, classes),
        tokenizer=data.tokenizer,
        validation_rows=len(data.validation),
        fingerprint=data.fingerprint,
    )


def _label_counts(examples: Examples, classes: int) -> list[int]:
    counts = np.bincount(examples.labels, minlength=classes) if classes else [len(examples)]
    return [int(count) for count in counts]


# A simulation's worker serves many clients in turn, and they all share this.
@functools.lru_cache(maxsize=1)
def _prepare(run: str, device: str) -> tuple[Shares, Trainer]:
    join = Join.model_validate_json(run)
    config = join.config
    try:
        data = load_data(config, join.signature)
    except KeyError:  # a label or column that the run does not know
        data = None
    if data is None or data.fingerprint != join.fingerprint:
        raise BadInputError("its data differ from those that the run began with")
    return Shares(config, data), Trainer.for_run(config, join.signature, device, join.class_counts)
