"""A node's own settings, and what it tells a server of itself."""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from flwr.app import Context
from flwr.common import Scalar

from client_app.policy import Policy
from conf.errors import BadInputError, TooSmallError
from conf.schema import Config, DataSettings, Form, Part, UsersData, with_path, with_rules_of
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
from task.training.schedule import step_count, step_size

log = logging.getLogger("undrift")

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
    policy: Policy | None = None
    """A stock or simulated node has none, and follows the run's."""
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
            policy=_policy_of(str(given["own-policy"])) if "own-policy" in given else None,
            site_of=int(given.get("site-of", 0)),
        )

    @property
    def has_own_data(self) -> bool:
        return bool(self.data or self.site_of)

    def within(self, config: Config) -> Self:
        """A node with no data of its own stands for one of `task.sites`."""
        if self.data or not config.site_files:
            return self
        paths = site_paths(config.site_files)
        count = self.site_of or config.clients or self.nodes or len(paths)
        if config.clients == count == 1 and len(paths) > 1:
            return self
        if len(paths) != count or self.client >= count:
            raise BadInputError(f"task.sites has {len(paths)} sites, so it needs as many nodes")
        name, path = list(paths.items())[self.client]
        return replace(self, data=str(path), name=name)

    def min_rows(self, config: Config) -> int:
        return (self.policy or config.policy).min_rows if self.has_own_data else 1

    def threshold(self, config: Config) -> int:
        """Return the fewest people behind a value. Noise that hides each row needs no more."""
        return 1 if config.egress.has_ledger else self.min_rows(config)

    def introduce(self, config: Config) -> Introduction:
        device = pick_device(self.device or config.device)
        summary: DataSummary | None = None
        if self.state:
            Path(self.state).mkdir(parents=True, exist_ok=True)
        name = who(self.client, self.name or "")
        try:
            summary = self._summary(config, name) if self.has_own_data else None
        except TooSmallError as error:
            if self.state:
                log.warning("%s sits out: %s", name, error)
        return Introduction(
            client=self.client,
            nodes=self.nodes,
            is_site=bool(self.state),
            data=summary,
            sits_out=self.has_own_data and not summary,
            name=self.name or "",
            emulates=[] if config.precision == "fp32" else emulated_precisions(device),
        )

    def _summary(self, config: Config, name: str) -> DataSummary:
        data = self.own_data(config)
        if data.split_sizes[0] < self.min_rows(config):
            raise TooSmallError(f"it has fewer than {self.min_rows(config)} rows to train on")
        if rows_in_update(config, data) < self.threshold(config):
            raise BadInputError(
                f"fewer than policy.min_rows={self.threshold(config)} rows would be behind an "
                "update; raise local.steps or local.batch_size"
            )
        show_notes(data.raw.notes if self.data else [], name)
        return _summarise(data, config)

    def names(self, config: Config) -> list[str]:
        """Return the labels and categories that `introduce` has held back."""
        return entries_of(self.signature(config))

    def signature(self, config: Config) -> Signature:
        """Return the names in its own data that it may tell, and no statistics."""
        return _told(self.own_data(config))

    def own_data(self, config: Config) -> Data:
        return load_data(self.data_settings(config))

    def data_settings(self, config: Config) -> DataSettings:
        is_noised = self.has_own_data and config.egress.updates == "noised"
        if is_noised and (advice := missing_schema(config.task)):
            raise BadInputError(advice)  # an honest server has refused already
        settings = replace(self.with_own_paths(config).data, is_site=bool(self.data))
        if self.has_own_data:
            settings = replace(settings, min_rows=self.threshold(config))
        if self.site_of and not self.data:
            part = Part(config.partition, self.site_of, config.seed, self.client)
            return replace(settings, part=part)
        if self.data and self.ledger and config.egress.has_ledger:
            settings = _under_record_privacy(settings, self.ledger.path.with_name(KEY_FILE))
        return self.policy.applied_to(settings) if self.policy and self.data else settings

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


_policy_of = functools.lru_cache(maxsize=8)(Policy.model_validate_json)


def _under_record_privacy(settings: DataSettings, key_file: Path) -> DataSettings:
    if not key_file.exists():
        write_atomically(key_file, os.urandom(KEY_BYTES), mode=0o600)
    if len(secret := key_file.read_bytes()) < KEY_BYTES:
        raise BadInputError(f"its {KEY_FILE} must hold at least {KEY_BYTES} secret bytes")
    if isinstance(task := settings.task, UsersData):  # a refusal of a column would tell of the rows
        task = task.model_copy(update={"accept": [*task.accept, "all"]})
    return replace(settings, task=task, secret=secret)


def rows_in_update(config: Config, data: Data, work: float = 1) -> int:
    rows = len(data.train)
    return min(rows, step_count(config.local, rows, work) * step_size(config.local, rows))


def _told(data: Data) -> Signature:
    """Return the names of labels, columns and categories, and no statistics."""
    signature = data.named
    columns = {
        key: [column.without_statistics() for column in getattr(signature, key)]
        for key in ("columns", "targets")
    }
    return signature.model_copy(update=columns)


def _summarise(data: Data, config: Config) -> DataSummary:
    signature, (rows, validation, test) = _told(data), data.split_sizes
    if not data.settings.secret and data.validation.count_people() < data.settings.min_rows:
        validation = 0
    if data.settings.secret:  # that it lacks the event tells of its rows
        absent = [setting for setting in signature.absent if "task.positive" not in setting]
        signature = signature.model_copy(update={"absent": absent})
    return DataSummary(
        signature=without_names(signature) if config.egress.names is Form.MASKED else signature,
        rows=rows,
        test_rows=test,
        tokenizer=data.tokenizer,
        validation_rows=validation,
        fingerprint=data.fingerprint,
        source=data.source,
        no_outcome=_told_without_outcome(data),
    )


def _told_without_outcome(data: Data) -> int:
    rows, people = sum(data.raw.no_outcome.values()), data.train.people
    rows_each = (
        1 if people is None else int(np.unique(people, return_counts=True)[1].max(initial=1))
    )
    is_told = not data.settings.secret and rows > (data.settings.min_rows - 1) * rows_each
    return rows if is_told and not data.settings.part else 0
