"""Each simulated client's share of one data set."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conf.schema import Natural, Partition
from task.data.examples import Examples
from task.data.partitions import deals_groups, split_alike, split_rows
from task.data.parts import Parts
from task.loading.data import Data

SPLITS = ("val", "test")
GROUPED = "-grouped"


@dataclass(frozen=True)
class Shares:
    """Row numbers for each client. Its held-out rows follow the mix of its training rows."""

    data: Data
    partition: Partition
    clients: int
    seed: int

    @property
    def site_names(self) -> Sequence[str]:
        return self.data.raw.site_names if isinstance(self.partition, Natural) else ()

    @property
    def fingerprint(self) -> str:
        """The data's, marked where keeping groups together changes who gets a row."""
        splits = (self.data.train, *self.data.held_out.values())
        is_changed = deals_groups(self.partition, self.data.train, self.clients) and any(
            e.groups is not None and len(np.unique(e.groups)) < len(e) for e in splits
        )
        return self.data.fingerprint + (GROUPED if is_changed else "")

    def client_names(self) -> list[str]:
        """Empty unless each client is one named site."""
        names = (
            [self.site_names[site] for site in np.unique(np.asarray(self.data.train.sites))]
            if self.site_names
            else []
        )
        return (
            names if len(names) == self.clients and names != [*map(str, range(len(names)))] else []
        )

    @functools.cached_property
    def train(self) -> Parts:
        return split_rows(self.partition, self.data.train, self.clients, self.seed)

    @functools.cached_property
    def held_out(self) -> dict[str, Parts]:
        partition, seed, data = self.partition, self.seed, self.data
        return {
            split: split_alike(partition, data.train, self.train, data.held_out[split], seed)
            for split in SPLITS
        }

    def of(self, part: int) -> tuple[Examples, dict[str, Examples]]:
        held_out = {s: self.data.held_out[s].select(self.held_out[s][part]) for s in SPLITS}
        return self.data.train.select(self.train[part]), held_out
