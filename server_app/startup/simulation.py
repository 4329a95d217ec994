"""What a simulation reads and how many clients it has, known before any process starts."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conf.errors import BadInputError
from conf.overrides import as_arguments
from conf.schema import MAX_CLIENTS, Config, Natural, rules_of
from conf.validation import listed
from server_app.nodes.participants import Participants, split_participants
from server_app.storage.run_folder import RunFolder
from strategies.runtime.lookup import find_aggregator, find_strategy
from task.data.overview import show_reading
from task.data.signature import Signature
from task.devices import pick_device
from task.loading.data import Data
from task.loading.pooling import joint_digest, load_all, load_sites
from task.loading.shares import Shares
from task.loading.sites import site_paths, tell_of_papers
from task.loading.suppression import without_moments
from task.objectives.lookup import objective_for

DEFAULT_CLIENTS = 10


@dataclass(frozen=True)
class Checked:
    clients: int
    fingerprint: str
    validation_rows: int


def check_simulation(config: Config) -> Checked:
    """Refuse what a simulation would, before any process is started for it."""
    find_strategy(config)
    find_aggregator(config)
    pick_device(config.device)
    if config.out and not config.resume:
        RunFolder(config.out).refuse_if_taken()
    if config.resume and (run := RunFolder(config.resume).read()).participants.sites:
        where = run.federation if run.federation and Path(run.federation).is_dir() else "FEDERATION"
        words = ["undrift", "deploy", "run", where, *as_arguments({"resume": config.resume})]
        raise BadInputError(
            f"{config.resume} ran on a deployment, whose sites hold its state; "
            f"resume it there: {shlex.join(words)}"
        )
    return check_data(config)


def check_data(config: Config) -> Checked:
    if not config.site_files:
        data = load_all(config.data)
        _check_rules(config, [*data.raw.site_names, *data.raw.no_outcome])
        shares = Shares(data, config.partition, _client_count(config, data), config.seed)
        return Checked(shares.clients, shares.fingerprint, len(data.validation))
    paths = site_paths(config.site_files)
    if config.clients not in (None, 1, len(paths)):
        raise BadInputError(
            f"clients={config.clients}, but task.sites has {len(paths)} sites; "
            "set clients=null, or clients=1 to pool their rows"
        )
    tell_of_papers(config.site_files)
    _check_rules(config, [*paths])
    sites = load_sites(config.data, paths).values()
    return Checked(
        config.clients or len(paths),
        joint_digest(site.fingerprint for site in sites),
        sum(len(site.validation) for site in sites),
    )


def _check_rules(config: Config, sites: list[str]) -> None:
    """A misspelt name would leave that site's file as it is. `init` brings other sites' rules."""
    if not config.init and (unknown := rules_of(config.task).unknown(sites)):
        named = listed([site for site in sites if site])
        raise BadInputError(
            f"task.harmonize has rules for the site '{unknown[0]}', but "
            + (f"the sites are {named}" if named else "these data have no named sites; use all")
        )


def simulated_split(
    config: Config, clients: list[int], sites: list[int], agreed: Signature | None = None
) -> tuple[Shares, Participants]:
    if config.data.is_discreet and not agreed:
        agreed = _discreet(config, load_all(config.data))
    shares = Shares(load_all(config.data, agreed), config.partition, len(clients), config.seed)
    data = shares.data
    show_reading(config.data, data.signature, len(data.train), data.raw.notes)
    objective = objective_for(config.task, data.signature)
    return shares, split_participants(shares, objective, clients, sites)


def _discreet(config: Config, data: Data) -> Signature:
    # Pooled sites keep only the first one's rows as they were read.
    signature = data.signature if config.site_files else data.named
    is_scaled = getattr(config.task, "standardize", True)
    return signature if is_scaled else without_moments(signature)


def _client_count(config: Config, data: Data) -> int:
    if config.clients or (not config.site_column and not isinstance(config.partition, Natural)):
        return config.clients or DEFAULT_CLIENTS
    sites = DEFAULT_CLIENTS if data.train.sites is None else len(np.unique(data.train.sites))
    if sites > MAX_CLIENTS:
        raise BadInputError(f"there are {sites:,} sites, and the limit is {MAX_CLIENTS:,} clients")
    return sites
