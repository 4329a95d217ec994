"""Test a strategy's promise `is_linear`, on synthetic replies."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strategies.base.replies import EVERYONE, Reply, Role, weighted_mean, with_plain_names
from strategies.base.strategy import Strategy
from strategies.runtime.coordinator import Coordinator, coordinated
from task.seeds import stream

COHORT = 6
SCALES = (1e-3, 10.0)
"""Of the updates, since a rule may be linear for small ones only."""
TOLERANCE = 1e-3


def keeps_linear_promise(strategy: Strategy, is_pooled: bool) -> bool:
    """Whether a cohort gives the same step and state as its mean does.

    A robust rule or noise hands the strategy one pooled reply. Masking gives each client the mean.
    """
    stand_in = _pooled if is_pooled else _alike
    for scale in SCALES:
        try:
            each = _outcome(strategy, scale, list)
        except Exception:  # a user's code may refuse synthetic values, which shows nothing
            continue
        try:
            mean = _outcome(strategy, scale, stand_in)
        except Exception:
            return False
        if each.keys() != mean.keys() or not all(_is_close(each[k], mean[k]) for k in each):
            return False
    return True


def _outcome(
    strategy: Strategy, scale: float, handed: Callable[[Sequence[Reply]], Sequence[Reply]]
) -> dict[str, Any]:
    """Aggregate a first, a second and a last round on a fresh copy."""
    trial, outcome = coordinated(type(strategy)(strategy.plan, strategy.settings)), {}
    trial.weights = copy.deepcopy(trial.weights)
    for trial.round in (1, 2, max(3, strategy.plan.config.rounds)):
        replies = _synthetic(trial, scale)
        trial.versions.update((reply.client, trial.round) for reply in replies)
        named = [replace(r, sections=with_plain_names(r.sections)) for r in handed(replies)]
        with np.errstate(all="ignore"):
            outcome[f"step {trial.round}"] = trial.aggregate(named)
    return outcome | {f"state {key}": value for key, value in trial.state.items()}


def _synthetic(strategy: Strategy, scale: float) -> list[Reply]:
    """The updates nearly cancel, which sets their mean far apart from each of them."""
    random, clients = stream(0, "linearity", strategy.round), strategy.plan.active[:COHORT]
    weights = np.array([1 if strategy.weighs_equally else strategy.plan.rows[c] for c in clients])
    shares, columns = weights / weights.sum(), {}
    for name, like in Coordinator.of(strategy).expected().items():
        values = random.uniform(1, 2, (len(clients), *like.shape))
        if strategy.sends.get(name) in (Role.UPDATE, Role.VARIATE):
            values -= 1.5
            values = scale * (values - 0.9 * np.average(values, 0, shares))
        columns[name] = values.astype(like.dtype)
    return [
        Reply(client, {name: np.asarray(columns[name][n]) for name in columns}, share, share / 2)
        for n, (client, share) in enumerate(zip(clients, shares.tolist(), strict=True))
    ]


def _mean(replies: Sequence[Reply]) -> dict[str, np.ndarray]:
    flat = [replace(r, sections={n: np.ravel(v) for n, v in r.sections.items()}) for r in replies]
    return {
        name: weighted_mean(flat, name).reshape(like.shape).astype(like.dtype)
        for name, like in replies[0].sections.items()
    }


def _pooled(replies: Sequence[Reply]) -> list[Reply]:
    return [Reply(EVERYONE, _mean(replies), 1.0, sum(r.population_share for r in replies))]


def _alike(replies: Sequence[Reply]) -> list[Reply]:
    mean = _mean(replies)
    return [replace(reply, sections=mean) for reply in replies]


def _is_close(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray | np.generic | float):
        return True  # such as a count of replies, which need not steer anything
    if np.shape(first) != np.shape(second):
        return False
    gap, size = (
        np.linalg.norm(np.ravel(v)) for v in (np.subtract(first, second, dtype=float), first)
    )
    return not gap > TOLERANCE * size
