"""A cohort's replies as the one reply that a linear strategy then aggregates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conf.errors import RunFailedError
from strategies.base.aggregator import Aggregator
from strategies.base.replies import EVERYONE, Reply, Role
from strategies.parts.aggregator import median
from strategies.parts.chain import Part, Round
from strategies.parts.round_metrics import RECORD_KEYS
from strategies.transport import keys
from task.files import as_json
from task.objectives.scoring import SCORES


@dataclass(frozen=True)
class Pooling(Part):
    rule: Aggregator
    roles: Mapping[str, Role]

    name = "aggregator"

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        pooled, notes = pool(self.rule, replies, self.roles)
        round_.metrics.update(notes)
        return [pooled]


def pool(
    rule: Aggregator, replies: Sequence[Reply], roles: Mapping[str, Role]
) -> tuple[Reply, dict[str, Any]]:
    """Return the pooled reply, and the rule's metrics for each client.

    Every section is judged on its own, since an honest update may come with a poisoned variate.
    """
    shares = np.array([reply.cohort_share for reply in replies])
    sections, notes, has_buffers = {}, {}, np.size(replies[0].sections.get("buffers", ()))
    loss = {keys.LOSS: Role.STATISTIC} if keys.LOSS in replies[0].sections else {}
    for name, role in {**roles, **loss}.items():
        values = [reply[name] for reply in replies]
        if role is Role.STATISTIC or not values[0].size:
            sections[name] = np.median(values, axis=0)
            continue
        sections[name] = np.asarray(rule.combine(values, shares))
        if sections[name].shape != values[0].shape:
            raise RunFailedError(
                f"the aggregator returned shape {sections[name].shape}, not {values[0].shape}"
            )
        if name == "update":
            clients = [str(reply.client) for reply in replies]
            for key, metrics in rule.notes.items():
                each = dict(zip(clients, as_json(np.round(metrics, 6)), strict=True))
                notes[f"rule_{key}" if key in RECORD_KEYS or key.startswith(SCORES) else key] = each
        if has_buffers and "buffers" not in sections:
            sections["buffers"] = rule.combine_buffers([r["buffers"] for r in replies], shares)
    if has_buffers and "buffers" not in sections:  # nothing to judge by
        sections["buffers"] = median([reply["buffers"] for reply in replies])
    if "counters" in replies[0].sections:
        sections["counters"] = np.max([reply["counters"] for reply in replies], axis=0)
    return Reply(EVERYONE, sections, 1.0, sum(r.population_share for r in replies)), notes
