"""Who takes part in a run and with what data: split from one set, or agreed with the sites."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from conf.errors import BadInputError
from conf.schema import Settings
from conf.validation import listed, who
from task.data.agreement import agree
from task.data.examples import Examples
from task.data.parts import Parts
from task.data.signature import Signature, key
from task.loading.pooling import joint_digest
from task.loading.shares import Shares
from task.objectives.base import Objective
from task.objectives.defaults import DECILES

if TYPE_CHECKING:  # reading a run must not wait for Flower
    from strategies.transport.protocol import Introduction

WITHHELD = "withheld"
"""Names the last of a site's label counts, if any site has withheld some."""


class Participants(Settings):
    """The content of partition.json. The lists are in the order of `clients`."""

    clients: list[int]
    label_counts: list[list[int]]
    test_label_counts: list[list[int]]
    signature: Signature
    validation_rows: int
    fingerprint: str
    site_fingerprints: list[str]
    """Empty unless the sites keep their own data."""
    sites: list[int]
    """The clients whose state is on a disk of their own."""
    source: str = ""
    """Unlike the fingerprint, the same for every seed."""
    strata: list[str] = []  # noqa: RUF012
    names: list[str] = []  # noqa: RUF012
    """Empty where the clients have only their numbers."""
    pooled_counts: list[list[int]] = []  # noqa: RUF012
    """All clients' training rows by label, and their test rows, where the clients' own counts are
    not by label: under secure aggregation, or if the Objective's strata are something else."""
    no_outcome: dict[str, int] = {}  # noqa: RUF012
    """The rows that were left out for having none, by the site's name."""

    def all_names(self) -> dict[int, str]:
        return dict(zip(self.clients, self.names or map(str, self.clients), strict=True))

    def name_of(self, client: int) -> str:
        return self.names[self.clients.index(client)] if self.names else str(client)

    def who(self, client: int) -> str:
        name = self.name_of(client)
        return who(client, "" if name == str(client) else name)

    def find(self, given: str) -> int:
        """Return the client with this number or, failing that, this name."""
        if not (given.isdecimal() and int(given) in self.clients):
            return self.named(given)
        if given in self.names and self.name_of(int(given)) != given:
            logging.getLogger("undrift").warning(
                "Client %s is %s. For the site named %s, use --site",
                given,
                self.who(int(given)),
                given,
            )
        return int(given)

    def named(self, name: str) -> int:
        names = self.all_names()
        for same in (str, key):
            for client in (client for client, own in names.items() if same(own) == same(name)):
                return client
        raise BadInputError(
            f"the run has no client {name}; its clients are {listed([*names.values()])}"
        )

    def rows(self) -> dict[int, int]:
        return dict(zip(self.clients, map(sum, self.label_counts), strict=True))

    def class_names(self) -> list[str]:
        """Of the columns of `label_counts`."""
        deciles = [f"decile {n + 1}" for n in range(DECILES)]  # format 1 does not list those
        return self.strata or self.signature.classes or deciles

    def class_counts(self, of_test: bool = False) -> list[int]:
        if self.pooled_counts:
            return self.pooled_counts[of_test]
        counts = self.test_label_counts if of_test else self.label_counts
        return np.sum(counts, axis=0).tolist()


def split_participants(
    shares: Shares, objective: Objective, clients: Iterable[int], sites: list[int]
) -> Participants:
    data, strata = shares.data, objective.strata_names()

    def counts(examples: Examples, parts: Parts) -> list[list[int]]:
        kinds = examples.kinds()
        if len(strays := kinds[(kinds < 0) | (kinds >= len(strata))]):
            raise BadInputError(
                f"the Objective's strata() gives a row the kind {strays[0]}, "
                f"but its strata_names() names only 0 to {len(strata) - 1}"
            )
        return parts.counts(kinds, len(strata)).tolist()

    by_stratum = counts(data.train, shares.train)
    pooled = [
        objective.label_counts(np.asarray(e.labels)).tolist() for e in (data.train, data.test)
    ]
    has_other_strata = len(pooled[0]) > 1 and pooled[0] != np.sum(by_stratum, 0).tolist()
    return Participants(
        clients=list(clients),
        label_counts=by_stratum,
        pooled_counts=pooled if has_other_strata else [],
        test_label_counts=counts(data.test, shares.held_out["test"]),
        signature=data.signature,
        validation_rows=len(data.validation),
        fingerprint=shares.fingerprint,
        site_fingerprints=[],
        sites=sites,
        source=data.source,
        strata=strata,
        names=shares.client_names(),
        no_outcome=data.raw.no_outcome,
    )


def agree_participants(nodes: Sequence["Introduction"], must_fit: bool = True) -> Participants:
    """Give sites with their own data one label order, or name the one that does not fit."""
    owners = [node for node in nodes if node.data]
    for node in nodes:
        if not node.data:
            raise BadInputError(
                f"{node.who}: its node config names no data, but {owners[0].who}'s "
                "does; either every site has its own data or none has"
            )
    names = names_of(nodes)
    sites = {node.who: node.data for node in nodes if node.data}
    return Participants(
        clients=[node.client for node in nodes],
        label_counts=[[site.rows] for site in sites.values()],
        test_label_counts=[[site.test_rows] for site in sites.values()],
        signature=agree({who: site.signature for who, site in sites.items()})
        if must_fit
        else Signature(classes=[], shape=[]),
        validation_rows=sum(site.validation_rows for site in sites.values()),
        fingerprint=joint_digest(site.fingerprint for site in sites.values()),
        site_fingerprints=[site.fingerprint for site in sites.values()],
        sites=[node.client for node in nodes if node.is_site],
        source=joint_digest(site.source for site in sites.values()),
        names=names,
        no_outcome={
            node.name or str(node.client): node.data.no_outcome
            for node in nodes
            if node.data and node.data.no_outcome
        },
    )


def names_of(nodes: Sequence["Introduction"]) -> list[str]:
    names = [node.name or str(node.client) for node in nodes]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise BadInputError(f"two nodes have the name '{name}'")
    return names if any(node.name for node in nodes) else []
