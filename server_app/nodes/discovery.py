"""Find the nodes of a federation and learn who they are."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from flwr.app import Error, MessageType
from flwr.serverapp import Grid
from pydantic import ValidationError

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from conf.validation import listed, who
from server_app.nodes.exchange import exchange, reason
from server_app.nodes.grids import is_simulation
from server_app.nodes.used_code import used_code
from strategies.transport.flower import ErrorCode
from strategies.transport.protocol import Hello, Introduction, Refusal, own_code

log = logging.getLogger("undrift")

POLL_SECONDS = 0.2
QUIET_SECONDS = 3.0
# Flower's codes for a node that is away or slow, as opposed to one that failed.
ABSENCES = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)

Greetings = tuple[dict[int, Introduction], dict[int, Error]]
"""By node id."""


class KeyHolder(NamedTuple):
    """The site that a node's key belongs to. It may have no name."""

    client: int
    name: str


def key_holders(grid: Grid) -> Mapping[int, KeyHolder]:
    """Return the sites that a run expects by their node ids, where the grid knows them."""
    return getattr(grid, "key_holders", {})


def sample_size(config: Config) -> int:
    """Enough simulated nodes that every worker loads PyTorch and the data before round 1."""
    return max(config.workers, os.cpu_count() or 1)


def greet(grid: Grid, config: Config, nodes: Iterable[int]) -> Greetings:
    if not is_simulation(grid) or config.site_files:
        return _ask_each(grid, config, nodes)
    # Flower's simulation checks every waiting message for every node, so asking all is quadratic.
    answers, errors = _ask_each(grid, config, sorted(nodes)[: sample_size(config)])
    if not answers:
        return {}, errors
    # All have registered by the time that one answers. Each is told its id when it joins.
    any_one, everyone = next(iter(answers.values())), sorted(grid.get_node_ids())
    return {
        node: any_one.model_copy(update={"client": n}) for n, node in enumerate(everyone)
    }, errors


def _ask_each(grid: Grid, config: Config, nodes: Iterable[int]) -> Greetings:
    modules = {} if is_simulation(grid) else used_code(config)
    hello = Hello(config=config, own_code=own_code(config), modules=modules).to_record()
    answers, errors = exchange(
        grid, dict.fromkeys(nodes, hello), MessageType.QUERY, patience(config)
    )
    introductions = {}
    for node, answer in answers.items():
        try:
            introductions[node] = Introduction.from_record(answer)
        except (KeyError, ValidationError):
            errors[node] = Error(int(Refusal.BAD_INPUT), f"node {node}: its answer is unreadable")
    for node, holder in key_holders(grid).items():
        owner, claim = who(*holder), introductions.get(node)
        if claim and (claim.client, holder.name and claim.name) != holder:
            errors[node] = Error(
                int(Refusal.BAD_INPUT),
                f"{owner}: its key is for partition-id {holder.client}, but its node.toml says "
                f"{claim.client} and the name '{introductions.pop(node).name}'",
            )
        elif (error := errors.get(node)) and error.code not in ABSENCES and holder.name:
            why = reason(error).removeprefix(f"{owner}: ").removeprefix(f"node {node}: ")
            errors[node] = Error(int(Refusal.BAD_INPUT), f"{owner}: {why}")
    return introductions, errors


def patience(config: Config) -> float:
    """Seconds for a message outside the rounds, in which a node may load and tokenise its data."""
    return max(config.faults.timeout, config.faults.connect_timeout)


def describe(node: int, error: Error) -> str:
    return reason(error) if error.code in list(Refusal) else f"node {node}: {reason(error)}"


def wait_until(ready: Callable[[], bool], seconds: float, waiting_for: Callable[[], str]) -> bool:
    start, announced = time.monotonic(), False
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited > QUIET_SECONDS and not announced:
            # By a child, which is heard even while a study mutes its runs.
            log.getChild("waiting").info("Waiting up to %g s for %s", seconds, waiting_for())
            announced = True
        time.sleep(POLL_SECONDS)
    return True


def discover(grid: Grid, config: Config, announced: int | None) -> dict[int, Introduction]:
    """Return every node of a new run by node id, in client order.

    The count is the nodes' own `num-partitions`, or `clients`, or the deployment's `announced`
    size, or else whoever is connected.
    """
    found: dict[int, Introduction] = {}

    def expected() -> int:
        stated = (node.nodes for node in found.values() if node.nodes)
        return next(stated, None) or config.clients or announced or max(1, len(found))

    def all_found() -> bool:
        connected = set(grid.get_node_ids())
        for node in found.keys() - connected:
            del found[node]
        introductions, errors = greet(grid, config, connected - found.keys())
        for node, error in errors.items():
            if error.code not in ABSENCES:
                raise BadInputError(describe(node, error))
        found.update(introductions)
        refuse_duplicates(found.values())
        refuse_other_count(config, found.values())
        return len(found) >= expected()

    def absent() -> str:
        return listed([who(*site) for node, site in key_holders(grid).items() if node not in found])

    seconds = config.faults.connect_timeout
    if not wait_until(all_found, seconds, lambda: f"{absent() or 'the nodes'} to connect"):
        came = f"only clients {sorted(node.client for node in found.values())} of {expected()}"
        outcome = f"{absent()} did not connect" if absent() else f"{came} connected"
        raise RunFailedError(f"{outcome} within faults.connect_timeout={seconds:g} s")
    if config.clients and len(found) > config.clients:
        raise BadInputError(f"clients={config.clients}, but {len(found)} nodes are connected")
    return dict(sorted(found.items(), key=lambda item: item[1].client))


def taking_part(nodes: Mapping[int, Introduction]) -> dict[int, Introduction]:
    """Leave out the sites that are too small."""
    small = [who.who for who in nodes.values() if who.sits_out]
    if len(small) == len(nodes):
        raise BadInputError("every site has too few people to train on, by its policy.min_rows")
    if small:
        verb = "sits" if len(small) == 1 else "sit"
        log.warning("%s %s out, with too few people (policy.min_rows)", listed(small), verb)
    return {node: who for node, who in nodes.items() if not who.sits_out}


def refuse_duplicates(nodes: Iterable[Introduction]) -> None:
    seen = set()
    for node in nodes:
        if node.client in seen:
            raise BadInputError(f"client {node.client}: two nodes have this partition-id")
        seen.add(node.client)


def refuse_other_count(config: Config, nodes: Iterable[Introduction]) -> None:
    for node in nodes:
        if config.clients and node.nodes and node.nodes != config.clients:
            fitting = f"num-supernodes={config.clients} client-resources-num-cpus={config.threads}"
            raise BadInputError(
                f"clients={config.clients}, but the federation has {node.nodes} nodes"
                + ("" if node.is_site else f"; add --federation-config '{fitting}'")
            )
