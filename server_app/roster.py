"""Who takes part in a run and with what data: split from one set, or agreed with the sites."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from conf.errors import BadInputError
from conf.schema import Config, Settings
from strategies.protocol import DataSummary, Introduction
from task.data import Data
from task.examples import Signature, sort_classes
from task.partitions import split_rows


class Roster(Settings):
    """The content of partition.json. The lists are in the order of `clients`."""

    clients: list[int]
    label_counts: list[list[int]]
    signature: Signature
    validation_rows: int
    fingerprint: str
    site_fingerprints: list[str]
    """Empty unless the sites keep their own data."""
    sites: list[int]
    """The clients whose state is on a disk of their own."""

    def rows(self) -> dict[int, int]:
        return dict(zip(self.clients, map(sum, self.label_counts), strict=True))


def split_roster(config: Config, data: Data, nodes: Sequence[Introduction]) -> Roster:
    labels, classes = data.train.labels, len(data.signature.classes)
    parts = split_rows(config.partition, labels, len(nodes), config.seed)
    return Roster(
        clients=[node.client for node in nodes],
        label_counts=[np.bincount(labels[rows], minlength=classes).tolist() for rows in parts],
        signature=data.signature,
        validation_rows=len(data.validation),
        fingerprint=data.fingerprint,
        site_fingerprints=[],
        sites=[node.client for node in nodes if node.is_site],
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
    width, encoding = _agree_inputs(sites)
    orders = [site.signature.classes for site in sites.values()]
    classes = orders[0]
    if any(order != classes for order in orders):
        classes = sort_classes({name for order in orders for name in order})
    counts = [dict(zip(s.signature.classes, s.label_counts, strict=False)) for s in sites.values()]
    fingerprints = [site.fingerprint for site in sites.values()]
    return Roster(
        clients=list(sites),
        label_counts=[[own.get(name, 0) for name in classes] for own in counts],
        signature=Signature(classes=classes, width=width, encoding=encoding),
        validation_rows=sum(site.validation_rows for site in sites.values()),
        fingerprint=hashlib.sha256("".join(fingerprints).encode()).hexdigest(),
        site_fingerprints=fingerprints,
        sites=list(sites),
    )


def _agree_inputs(sites: Mapping[int, DataSummary]) -> tuple[int, str]:
    inputs = {c: (site.signature.width, site.signature.encoding) for c, site in sites.items()}
    usual = Counter(inputs.values()).most_common(1)[0][0]
    model = next(client for client, own in inputs.items() if own == usual)
    for client, own in inputs.items():
        if own != usual:
            what = "tokenizer differs" if own[1] else f"{own[0]} input columns differ"
            raise BadInputError(f"client {client}: its {what} from client {model}'s")
    return usual
