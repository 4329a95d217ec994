"""Who takes part in a run and with what data: split from one set, or agreed with the sites."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from conf.errors import BadInputError
from conf.schema import Settings
from strategies.transport.protocol import Introduction
from task.data import features
from task.data.examples import Examples
from task.data.shares import Shares
from task.data.signature import Signature, find_twins, refuse_absent, sort_classes
from task.objectives.base import TENTHS

Held = TypeVar("Held")


class Roster(Settings):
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

    def rows(self) -> dict[int, int]:
        return dict(zip(self.clients, map(sum, self.label_counts), strict=True))

    def class_names(self) -> list[str]:
        """Of the columns of `label_counts`."""
        tenths = [f"tenth {n + 1}" for n in range(TENTHS)]  # format 1 does not list those
        return self.strata or self.signature.classes or tenths

    def class_counts(self) -> list[int]:
        return [sum(column) for column in zip(*self.label_counts, strict=True)]


def split_roster(
    shares: Shares, strata: list[str], clients: Iterable[int], sites: list[int]
) -> Roster:
    """`strata` are the Objective's names for the kinds of rows."""
    data, train = shares.data, shares.data.train

    def counts(examples: Examples, by_client: list[np.ndarray]) -> list[list[int]]:
        kinds = examples.kinds()
        return [np.bincount(kinds[rows], minlength=len(strata)).tolist() for rows in by_client]

    return Roster(
        clients=list(clients),
        label_counts=counts(train, shares.train),
        test_label_counts=counts(data.test, shares.held_out["test"]),
        signature=data.signature,
        validation_rows=len(data.validation),
        fingerprint=data.fingerprint,
        site_fingerprints=[],
        sites=sites,
        source=data.source,
        strata=strata,
    )


def agree_roster(nodes: Sequence[Introduction]) -> Roster:
    """Give sites with their own data one label order, or name the one that does not fit."""
    sites = {node.client: node.data for node in nodes if node.data}
    for node in nodes:
        if node.client not in sites:
            raise BadInputError(
                f"client {node.client}: its node config names no data, but client {min(sites)}'s "
                "does; either every site has its own data or none has"
            )
    signature = _agree({client: site.signature for client, site in sites.items()})

    fingerprints = [site.fingerprint for site in sites.values()]
    return Roster(
        clients=list(sites),
        label_counts=[[site.rows] for site in sites.values()],
        test_label_counts=[[site.test_rows] for site in sites.values()],
        signature=signature,
        validation_rows=sum(site.validation_rows for site in sites.values()),
        fingerprint=hashlib.sha256("".join(fingerprints).encode()).hexdigest(),
        site_fingerprints=fingerprints,
        sites=list(sites),
        source=hashlib.sha256("".join(s.source for s in sites.values()).encode()).hexdigest(),
    )


def _agree(sites: Mapping[int, Signature]) -> Signature:
    first = next(iter(sites.values()))
    refuse_absent(list(sites.values()))
    if odd := _odd_one(sites, lambda site: site.encoding):
        raise BadInputError(f"client {odd[0]}: its tokenizer differs from client {odd[1]}'s")
    if odd := _odd_one(sites, lambda site: frozenset(column.name for column in site.columns)):
        own, usual = ({column.name for column in sites[client].columns} for client in odd)
        raise BadInputError(
            f"client {odd[0]}: its columns differ from client {odd[1]}'s in {sorted(own ^ usual)}"
        )
    if odd := _odd_one(
        sites, lambda site: (() if site.columns else tuple(site.shape), len(site.targets))
    ):
        raise BadInputError(f"client {odd[0]}: its examples differ in shape from client {odd[1]}'s")

    named = {client: {c.name: c for c in site.columns} for client, site in sites.items()}
    columns = []
    for name in (column.name for column in first.columns):
        kinds = {c: own[name].categories is None for c, own in named.items() if own[name].count}
        if odd := _odd_one(kinds, lambda is_numeric: is_numeric):
            raise BadInputError(
                f"client {odd[0]}: column '{name}' holds numbers at one of it and client {odd[1]}, "
                "and text at the other; mend it, or list it in task.categories"
            )
        columns.append(features.merged([own[name] for own in named.values()]))
    classes = first.classes
    if any(site.classes != classes for site in sites.values()):
        classes = sort_classes({name for site in sites.values() for name in site.classes})
    if twins := find_twins(classes):
        first_at, second_at = (next(c for c in sites if name in sites[c].classes) for name in twins)
        raise BadInputError(
            f"client {second_at}: its label {twins[1]!r} is {twins[0]!r} at client {first_at}"
        )
    return Signature(
        classes=classes,
        shape=[sum(column.width for column in columns)] if columns else first.shape,
        encoding=first.encoding,
        columns=columns,
        targets=[
            *map(features.merged, zip(*(site.targets for site in sites.values()), strict=True))
        ],
    )


def _odd_one(
    sites: Mapping[int, Held], trait: Callable[[Held], Hashable]
) -> tuple[int, int] | None:
    """Return a client whose trait is not the commonest, and one whose is."""
    traits = {client: trait(held) for client, held in sites.items()}
    if len(counts := Counter(traits.values())) < 2:
        return None
    usual = counts.most_common(1)[0][0]
    odd = next(client for client, own in traits.items() if own != usual)
    return odd, next(client for client, own in traits.items() if own == usual)
