"""A node's own settings, and what it tells a server of itself."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from flwr.app import Context
from flwr.common import Scalar

from conf.errors import BadInputError
from conf.schema import Config, DataSettings, Form, Part, with_path, with_rules_of
from conf.validation import who
from strategies.privacy.ledger import LEDGER, Ledger
from strategies.privacy.refusals import missing_schema
from strategies.transport.protocol import DataSummary, Introduction
from task.data.names import entries_of, without_names
from task.data.overview import show_notes
from task.data.signature import Signature
from task.devices import emulated_precisions, pick_device
from task.files import KEY_BYTES, KEY_FILE, write_atomically
from task.loading.data import Data, load_data
from task.loading.sites import site_paths

_BUDGET = ("max_epsilon", "delta")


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
    name: str | None
    ledger: Ledger | None = None
    """A real site's. Its own node keeps it beside node.toml, and a stock one in `state`."""
    shares_scores: bool = True
    min_rows: int = 1
    site_of: int = 0
    """In a study on local files, the number of sites, of which only some may take part."""

    @classmethod
    def of(cls, context: Context) -> Self:
        return cls.from_config(context.node_config)

    @classmethod
    def from_config(cls, given: Mapping[str, Scalar]) -> Self:
        client, nodes = given.get("partition-id"), given.get("num-partitions")
        if not isinstance(client, int) or client < 0 or not isinstance(nodes, int | None):
            raise BadInputError("its node config needs partition-id, a whole number from 0")
        if "data" in given and "state" not in given:
            raise BadInputError("its node config names data, so it must also name a state folder")
        if any(key.startswith("policy.") for key in given):
            raise BadInputError("its node config has a policy, which a stock SuperNode cannot keep")
        keys = ("data", "state", "device", "tokenizer", "pretrained", "name")
        own = {key: str(given[key]) if key in given else None for key in keys}
        ledger = None
        if own["state"]:
            budget = {k: float(given[f"ledger.{k}"]) for k in _BUDGET if f"ledger.{k}" in given}
            ledger = Ledger(Path(str(given.get("ledger", own["state"])), LEDGER), **budget)
        shares_scores = bool(given.get("noised_scores", True))
        return cls(
            client,
            nodes,
            **own,
            ledger=ledger,
            shares_scores=shares_scores,
            min_rows=int(given.get("min_rows", 1)),
            site_of=int(given.get("site-of", 0)),
        )

    @property
    def has_own_data(self) -> bool:
        return bool(self.data or self.site_of)

    def within(self, config: Config) -> Self:
        """A node with no data of its own stands for one of `task.sites`."""
        if self.data:
            return self
        if not config.site_files:
            return replace(self, min_rows=config.policy.min_rows) if self.site_of else self
        paths = site_paths(config.site_files)
        count = self.site_of or config.clients or self.nodes or len(paths)
        if config.clients == count == 1 and len(paths) > 1:
            return self
        if len(paths) != count or self.client >= count:
            raise BadInputError(f"task.sites has {len(paths)} sites, so it needs as many nodes")
        name, path = list(paths.items())[self.client]
        return replace(self, data=str(path), name=name, min_rows=config.policy.min_rows)

    def introduce(self, config: Config) -> Introduction:
        device = pick_device(self.device or config.device)
        summary = None
        if self.state:
            Path(self.state).mkdir(parents=True, exist_ok=True)
        if self.has_own_data:
            data = self.own_data(config)
            show_notes(data.raw.notes if self.data else [], who(self.client, self.name or ""))
            summary = _summarise(data, config, bool(self.state))
        return Introduction(
            client=self.client,
            nodes=self.nodes,
            is_site=bool(self.state),
            data=summary,
            name=self.name or "",
            emulates=[] if config.precision == "fp32" else emulated_precisions(device),
        )

    def names(self, config: Config) -> list[str]:
        """Return the labels and categories that `introduce` has held back."""
        return entries_of(self.signature(config))

    def signature(self, config: Config) -> Signature:
        """Return the names in its own data that it may tell, and no statistics."""
        return _told(self.own_data(config), config)

    def own_data(self, config: Config) -> Data:
        if config.egress.updates == "noised" and (advice := missing_schema(config.task)):
            raise BadInputError(advice)  # an honest server has refused already
        return load_data(self.data_settings(config))

    def data_settings(self, config: Config) -> DataSettings:
        settings = replace(self.with_own_paths(config).data, is_site=bool(self.data))
        if self.site_of and not self.data:
            part = Part(config.partition, self.site_of, config.seed, self.client)
            return replace(settings, part=part)
        if not (self.data and self.ledger and config.egress.has_ledger):
            return settings
        if not (path := self.ledger.path.with_name(KEY_FILE)).exists():
            write_atomically(path, os.urandom(KEY_BYTES), mode=0o600)
        if len(secret := path.read_bytes()) < KEY_BYTES:
            raise BadInputError(f"its {KEY_FILE} must hold at least {KEY_BYTES} secret bytes")
        return replace(settings, secret=secret)

    def with_own_paths(self, config: Config) -> Config:
        if self.data:
            own_task = with_rules_of(config.task, self.name or str(self.client))
            own_task = with_path(own_task, str(Path(self.data).absolute()))
            config = config.model_copy(update={"task": own_task})
        task = {"tokenizer": self.tokenizer or self.pretrained}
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


def _told(data: Data, config: Config) -> Signature:
    """Return the names of labels, columns and categories, and no figures."""
    signature = data.without_lone_names(config.task) if config.data.is_discreet else data.signature
    columns = {
        key: [column.without_statistics() for column in getattr(signature, key)]
        for key in ("columns", "targets")
    }
    return signature.model_copy(update=columns)


def _summarise(data: Data, config: Config, is_real: bool) -> DataSummary:
    signature = _told(data, config)
    if is_real and config.egress.updates == "noised":  # that it lacks the event tells of its rows
        absent = [setting for setting in signature.absent if "task.positive" not in setting]
        signature = signature.model_copy(update={"absent": absent})
    return DataSummary(
        signature=without_names(signature) if config.egress.names is Form.MASKED else signature,
        rows=len(data.train),
        test_rows=len(data.test),
        tokenizer=data.tokenizer,
        validation_rows=len(data.validation),
        fingerprint=data.fingerprint,
        source=data.source,
    )
