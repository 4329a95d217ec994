"""Deal rows out to clients. Every row goes to exactly one, and a group's rows go together."""

import numpy as np
from numpy.random import Generator

from conf import schema
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.parts import Parts
from task.seeds import stream
from task.targets import call_target, find_target


def split_rows(partition: schema.Partition, train: Examples, clients: int, seed: int) -> Parts:
    """Return each client's row numbers. A client may be left with none."""
    dealt, units = _units(partition, train, deals_groups(partition, train, clients))
    return Parts(_owners(partition, dealt, clients, seed)[units], clients)


def deals_groups(partition: schema.Partition, train: Examples, clients: int) -> bool:
    """Whether chance decides who gets a group. A real site always keeps its own rows."""
    if train.groups is None or clients == 1:
        return False
    is_natural = isinstance(partition, schema.Natural)
    return not is_natural or clients > len(np.unique(_kinds(partition, train)))


def split_alike(
    partition: schema.Partition, train: Examples, parts: Parts, other: Examples, seed: int
) -> Parts:
    """Deal held-out rows so that each client's follow the distribution of its training rows."""
    random, owners = stream(seed, "held-out partition"), parts.owners
    other, units = _units(partition, other, deals_groups(partition, train, len(parts)))
    kinds, other_kinds = _kinds(partition, train), _kinds(partition, other)
    if isinstance(partition, schema.Length):  # a length that no client has goes with the next
        known = np.unique(kinds)
        other_kinds = known[np.searchsorted(known, other_kinds).clip(max=len(known) - 1)]
    holders = dict(zip(np.unique(kinds).tolist(), _groups(kinds), strict=True))
    dealt = np.empty(len(other), np.int64)
    for rows in _groups(other_kinds):
        sharers = np.sort(owners[holders.get(other_kinds[rows[0]].item(), slice(None))])
        dealt[random.permutation(rows)] = sharers[
            (_points(len(rows), random) * len(sharers)).astype(int)
        ]
    return Parts(dealt[units], len(parts))


def skew(label_counts: np.ndarray) -> float:
    """Return the total variation between a client's labels and everyone's, averaged by size."""
    total = label_counts.sum()
    expected = np.outer(label_counts.sum(1), label_counts.sum(0)) / total
    return float(np.abs(label_counts - expected).sum() / (2 * total))


def _units(
    partition: schema.Partition, examples: Examples, is_grouped: bool
) -> tuple[Examples, np.ndarray | slice]:
    """Return a row of its commonest kind to stand for each group, and each row's place in those."""
    if not is_grouped or examples.groups is None or not len(examples):
        return examples, slice(None)
    groups = examples.groups
    is_by_site = isinstance(partition, schema.Natural) or getattr(partition, "column", None)
    if is_by_site and examples.sites is not None:
        groups = groups * (examples.sites.max() + 1) + examples.sites
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    units = first.argsort().argsort()[groups]  # in the rows' order, so lone rows go as they would
    kinds = np.unique(_kinds(partition, examples), return_inverse=True)[1]
    _, cells, counts = np.unique(
        units * len(kinds) + kinds, return_inverse=True, return_counts=True
    )
    order = np.lexsort((-counts[cells], units))
    return examples.select(order[np.unique(units[order], return_index=True)[1]]), units


def _kinds(partition: schema.Partition, examples: Examples) -> np.ndarray:
    """Return the property by which a partition tells rows apart."""
    if isinstance(partition, schema.Natural):
        if examples.sites is None:
            raise BadInputError("partition=natural needs partition.column, the column of sites")
        return examples.sites
    if isinstance(partition, schema.Length):
        return examples.lengths()
    return examples.kinds()


def _owners(partition: schema.Partition, train: Examples, clients: int, seed: int) -> np.ndarray:
    random, kinds = stream(seed, "partition"), _kinds(partition, train)
    match partition:
        case schema.Iid():
            return random.permutation(len(train)) % clients
        case schema.Dirichlet():
            return _dirichlet(kinds, clients, partition.alpha, partition.balanced, random)
        case schema.Quantity():
            return _dirichlet(np.zeros(len(train)), clients, partition.alpha, False, random)
        case schema.Classes():
            return _classes(kinds, clients, partition.per_client, random)
        case schema.Shards():
            shards = clients * partition.per_client
            return random.permutation(shards)[_slices(kinds, shards, random)] % clients
        case schema.Length():
            return _slices(kinds, clients, random)
        case schema.Natural():
            return _natural(kinds, clients, random)
        case schema.CustomPartition():
            return _from_partitioner(partition, kinds, train.sites, clients, seed)


def _dirichlet(
    labels: np.ndarray, clients: int, alpha: float, balanced: bool, random: Generator
) -> np.ndarray:
    """Share out each class in its own Dirichlet proportions."""
    owners, sizes = np.empty(len(labels), np.int64), np.zeros(clients, np.int64)
    for members in _groups(labels):
        rows = random.permutation(members)
        open_clients = np.flatnonzero(sizes * clients < len(labels) if balanced else sizes >= 0)
        edges = np.cumsum(random.dirichlet(np.full(len(open_clients), alpha)))[:-1]
        owners[rows] = open_clients[
            np.searchsorted(edges, _points(len(rows), random), side="right")
        ]
        sizes += np.bincount(owners[rows], minlength=clients)
    return owners


def _classes(labels: np.ndarray, clients: int, per_client: int, random: Generator) -> np.ndarray:
    """Give each client `per_client` classes, the least used first, and share each class evenly."""
    members = _groups(labels)
    if not len(members) / clients <= per_client <= len(members):
        raise BadInputError(
            f"partition.per_client={per_client} cannot cover {len(members)} classes with {clients} "
            f"clients; it must lie between {-(-len(members) // clients)} and {len(members)}"
        )
    holders: list[list[int]] = [[] for _ in members]
    uses = np.zeros(len(members))
    for client in range(clients):
        chosen = np.argsort(uses + random.random(len(members)))[:per_client]
        uses[chosen] += 1
        for label in chosen:
            holders[label].append(client)
    owners = np.empty(len(labels), np.int64)
    for rows, sharers in zip(members, holders, strict=True):
        owners[random.permutation(rows)] = np.resize(sharers, len(rows))
    return owners


def _slices(values: np.ndarray, count: int, random: Generator) -> np.ndarray:
    """Sort the rows by value, ties at random, and number `count` equal slices."""
    ranks = np.lexsort((random.random(len(values)), values)).argsort()
    return ranks * count // len(values)


def _natural(sites: np.ndarray, clients: int, random: Generator) -> np.ndarray:
    """One client for each site. Spare clients share a site, and spare sites share a client."""
    members, owners = _groups(sites), np.empty(len(sites), np.int64)
    for site, rows in enumerate(members):
        sharers = np.arange(site % clients, clients, len(members))
        owners[random.permutation(rows)] = np.resize(sharers, len(rows))
    return owners


def _from_partitioner(
    partition: schema.CustomPartition,
    labels: np.ndarray,
    sites: np.ndarray | None,
    clients: int,
    seed: int,
) -> np.ndarray:
    import datasets  # slow to import

    offered = {
        "num_partitions": clients,
        "seed": seed,
        "partition_by": "site" if partition.column else "label",
    }
    partitioner = call_target(find_target(partition.target_), partition, offered)
    columns = {"row": np.arange(len(labels)), "label": labels}
    try:
        partitioner.dataset = datasets.Dataset.from_dict(
            columns | ({} if sites is None else {"site": sites})
        )
        parts = [
            list(partitioner.load_partition(n)["row"]) for n in range(partitioner.num_partitions)
        ]
    except Exception as error:  # another library's code may raise anything
        raise BadInputError(f"{partition.target_} failed: {error!r}") from None
    if len(parts) != clients:
        raise BadInputError(
            f"{partition.target_} makes {len(parts)} parts; set clients={len(parts)}"
        )
    rows = np.array([row for part in parts for row in part], np.int64)
    if not np.array_equal(np.sort(rows), columns["row"]):
        raise BadInputError(
            f"{partition.target_} deals {len(rows):,} of {len(labels):,} rows; "
            "every row must go to exactly one client"
        )
    return np.repeat(np.arange(clients), [*map(len, parts)])[rows.argsort()]


def _points(count: int, random: Generator) -> np.ndarray:
    """Evenly spaced points in [0, 1) with a random start, which round shares without bias."""
    return (np.arange(count) + random.random()) / count


def _groups(values: np.ndarray) -> list[np.ndarray]:
    """Return the rows that hold each value, in the values' order."""
    return [*Parts(np.unique(values, return_inverse=True)[1])]
