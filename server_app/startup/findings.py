"""Stop before round 1 if the sites' files do not mean the same.

Where summaries may leave the sites, the server compares them. Otherwise it compares only the names
that it was told, and each site checks itself against the total or the schema.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
from flwr.serverapp import Grid

from conf.schema import Config, Natural, Series, Task, UsersData, schema_of
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants, agree_participants
from strategies.queries.base import Query
from strategies.queries.columns import LENGTH, Columns, headings_of
from strategies.queries.self_check import SelfCheck
from strategies.queries.summaries import Summaries, exact_profile
from strategies.transport.protocol import DataSummary, Introduction
from task.data.parts import Parts
from task.data.profile import Profile, Variable
from task.data.signature import key
from task.files import Arrays
from task.findings.comparing import compare
from task.findings.finding import Finding, refuse, unaccepted
from task.findings.self_check import one_sided
from task.loading.data import load_data
from task.loading.pooling import load_sites
from task.loading.sites import site_paths

Each = Callable[[Query], Mapping[str, Arrays]]
"""Returns every site's answer by its name."""


def refuse_differences(
    grid: Grid, config: Config, run_id: str, nodes: Mapping[int, Introduction]
) -> None:
    """This comes before the sites agree on their columns, which a finding may keep them from."""
    if not (_is_checked(config, nodes.values()) and len(nodes) > 1):
        return
    participants = agree_participants([*nodes.values()], must_fit=False)
    names = participants.all_names()
    told = {names[node.client]: node.data for node in nodes.values() if node.data}
    if config.egress.is_unrestricted:
        federation = Federation(grid, config, participants, run_id, survey="own")
        federation.admit(nodes)
        each = _by_name(federation, participants)
        refuse(compared(each, profiles_of(each, told, config.task), participants, config.task))
    elif not schema_of(config.task):
        refuse(between(profiles_by_names(told, config.task), config.task))


def refuse_own_findings(
    federation: Federation,
    config: Config,
    participants: Participants,
    nodes: Iterable[Introduction],
) -> None:
    """This comes once the sites have joined. A run has their total by then, and a survey asks."""
    is_compared = config.egress.is_unrestricted and len(participants.clients) > 1
    has_others = len(participants.clients) > 1 or schema_of(config.task)
    if _is_checked(config, nodes) and has_others and not is_compared:
        total = {}
        if config.egress.sums and not schema_of(config.task):
            total = (
                _total_in(participants, config.task)
                if participants.pooled_counts
                else masked_total(federation.sum, participants, config.task).variables
            )
        refuse(self_checks(_by_name(federation, participants), total, participants, config.task))


def refuse_differences_here(config: Config) -> None:
    """For sites whose rows this machine pools: those of one file, or `task.sites` as one client."""
    if not _is_checked(config, ()):
        return
    columns, task = {}, config.task
    if config.site_files:
        for name, data in load_sites(config.data, site_paths(config.site_files)).items():
            columns[name] = Columns(data.raw.splits["train"], data.raw, data.named, task)
    else:
        data = load_data(config.data)
        names, rows = data.raw.site_names, data.raw.splits["train"]
        parts = Parts(np.asarray(rows.sites), len(names))
        for code in np.flatnonzero(parts.sizes).tolist():
            columns[names[code]] = Columns(rows.select(parts[code]), data.raw, data.signature, task)
    if len(columns) > 1:
        refuse(between({name: exact_profile(own) for name, own in columns.items()}, config.task))


def has_findings(task: Task) -> bool:
    return isinstance(task, UsersData | Series) and not task.accepts("all")


def has_real_sites(config: Config) -> bool:
    """Clients that a partition deals rows to all write alike."""
    is_natural = isinstance(config.partition, Natural) and config.site_column
    return bool(config.site_files or is_natural)


def _is_checked(config: Config, nodes: Iterable[Introduction]) -> bool:
    """A finished model may be scored on anything."""
    if not has_findings(config.task):
        return False
    is_real = has_real_sites(config) or any(node.is_site for node in nodes)
    return is_real and bool(config.rounds or not config.init)


def profiles_of(
    each: Each, told: Mapping[str, DataSummary], task: Task, steps: Literal[4, 40] = 4
) -> dict[str, Profile]:
    query = Summaries.covering([site.signature for site in told.values()], task, steps)
    return {
        name: query.profile(answer, told[name].signature, task, told[name].rows)
        for name, answer in each(query).items()
    }


def masked_total(add: Callable[[Query], Arrays], participants: Participants, task: Task) -> Profile:
    """The first sum gives the means, and the second the deviations around those."""
    signature, rows = participants.signature, sum(participants.rows().values())
    query = Summaries.covering([signature], task)
    means = [0.0] * len(query.numbers)
    for _ in range(2 if means else 1):
        query = query.model_copy(update={"centres": np.nan_to_num(np.array(means))})
        total = query.profile(add(query), signature, task, rows)
        means = [total.variables[name].mean for name in query.numbers]
    return total


def profiles_by_names(told: Mapping[str, DataSummary], task: Task) -> dict[str, Profile]:
    """Return what the sites' introductions say: their columns, and perhaps their categories."""
    profiles = {}
    for site, summary in told.items():
        empty = {key(column.name) for column in summary.signature.columns if not column.count}
        variables = {
            name: Variable(
                heading.title,
                heading.is_label,
                0 if name in empty else summary.rows,
                counts=None
                if heading.categories is None
                else dict.fromkeys(heading.categories, math.nan),
                events=tuple(getattr(task, "positive", None) or ()) if heading.is_label else (),
            )
            for name, heading in headings_of(summary.signature, task).items()
        }
        profiles[site] = Profile(summary.rows, math.nan, variables)
    return profiles


def compared(
    each: Each, profiles: Mapping[str, Profile], participants: Participants, task: Task
) -> list[Finding]:
    """Return what the profiles show. Only a site can tell which of its values a schema lacks."""
    found = between(profiles, task)
    seen = {(finding.site, key(finding.column)) for finding in found}
    own = self_checks(each, {}, participants, task) if schema_of(task) else []
    return found + [finding for finding in own if (finding.site, key(finding.column)) not in seen]


def between(profiles: Mapping[str, Profile], task: Task) -> list[Finding]:
    features = {
        site: replace(own, variables={n: v for n, v in own.variables.items() if n != LENGTH})
        for site, own in profiles.items()
    }
    return unaccepted(compare(features), getattr(task, "accept", []))


def self_checks(
    each: Each, total: Mapping[str, Variable], participants: Participants, task: Task
) -> list[Finding]:
    answers = each(SelfCheck.against(total, getattr(task, "accept", [])))
    found = [finding for site in answers for finding in SelfCheck.read(answers[site], site)]
    rows = dict(zip(participants.all_names().values(), participants.rows().values(), strict=True))
    return one_sided(found, rows) if total else found


def _by_name(federation: Federation, participants: Participants) -> Each:
    names = participants.all_names()
    return lambda query: {names[c]: answer for c, answer in federation.each(query).items()}


def _total_in(participants: Participants, task: Task) -> dict[str, Variable]:
    signature, total = participants.signature, {}
    for column in (c for c in [*signature.columns, *signature.targets] if c.count > 1):
        sd, counts = column.sd * math.sqrt(column.count / (column.count - 1)), None
        if column.categories is not None:
            shares = zip(column.categories, column.shares or (), strict=False)
            counts = {name: share * column.count for name, share in shares}
        total[key(column.name)] = Variable("", False, column.count, 0, counts, column.mean, sd)
    for name, heading in headings_of(signature, task).items():
        rows = participants.class_counts()
        if heading.is_label and heading.categories and len(heading.categories) == len(rows):
            counts = dict(zip(heading.categories, map(float, rows), strict=True))
            total[name] = Variable("", filled=sum(rows), counts=counts)
    return total
