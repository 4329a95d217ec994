"""A cohort's replies as the one reply that a linear strategy then aggregates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conf.errors import RunFailedError
from strategies.base.replies import EVERYONE, Reply, Role
from strategies.parts.aggregator import Aggregator, median
from task.objectives.scoring import SCORES


def pool(
    rule: Aggregator, replies: Sequence[Reply], roles: Mapping[str, Role]
) -> tuple[Reply, dict[str, Any]]:
    """Return the pooled reply, and the rule's figures for each client.

    Every section is judged on its own, since an honest update may come with a poisoned variate.
    """
    shares = np.array([reply.cohort_share for reply in replies])
    sections, notes = {}, {}
    for name, role in {**roles, "loss": Role.STATISTIC}.items():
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
            for key, figures in rule.notes.items():
                # A name that a score has would be taken for that score.
                key = f"rule_{key}" if key.startswith(SCORES) else key
                notes[key] = dict(zip(clients, np.round(figures, 6).tolist(), strict=True))
        if "buffers" in replies[0].sections and "buffers" not in sections:
            sections["buffers"] = rule.combine_buffers([r["buffers"] for r in replies], shares)
    if "buffers" in replies[0].sections and "buffers" not in sections:  # nothing to judge by
        sections["buffers"] = median([reply["buffers"] for reply in replies])
    return Reply(EVERYONE, sections, 1.0, sum(r.population_share for r in replies)), notes
