"""Kaplan-Meier curves, by site and for groups of all sites' patients."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from strategies.privacy.masking import FEWEST_MASKED
from strategies.queries.regression.life_tables import CoarseLifeTables, FineLifeTables
from task.regression.expressions import Expression, among, as_expression
from task.regression.life_table import Curve, Intervals, coarsened, halfway, pooled, round_step
from undrift.studies.regress.fitting import PooledFit
from undrift.studies.regress.formula import Formula
from undrift.studies.regress.variables import Variables

STEPS, REACH = 90, 3
"""The grid has up to this many steps, to this many deviations above the mean time."""

Groups = dict[str, Expression]
Curves = dict[str, dict[str, Any]]
EVERYONE: Groups = {"all": as_expression(1)}


def groups_of(by: Formula, variables: Variables) -> Groups:
    """A row that is in no group, for an empty cell, is in no curve."""
    variables = replace(variables, formula=by, factor=by.outcome, fills={})
    if levels := variables.categories(by.outcome.tree):
        return {levels.label(place): levels.indicator(place) for place in levels.order}
    value, label = variables.number(by.outcome.tree), by.outcome.label
    kind = variables.screening.kind(label, value)
    if kind.negative or kind.fractional or kind.above_one:
        problem = f"by={label} is a number; give a condition, as in 'by={label} > 65'"
        raise variables.error(by.outcome.tree, problem)
    names = (f"not {label}", label) if value.is_condition else (f"{label}=0", f"{label}=1")
    return {name: among(value, [n]) for n, name in enumerate(names)}


def curves_of(fit: PooledFit, groups: Groups) -> dict[str, Curves]:
    sites, model = fit.sites, fit.design.model
    event, time = (each.value for each in model.outcomes)
    mean, squares = fit.moments[:, len(model.terms) + 1] / fit.counts.rows
    horizon = mean + REACH * math.sqrt(max(0, squares - mean**2)) or STEPS
    steps = math.ceil(horizon / (step := round_step(horizon, STEPS)))
    asked: dict[str, Any] = {
        "required": model.required,
        "event": event,
        "time": time,
        "step": step,
        "steps": steps,
    }
    coarse = CoarseLifeTables(groups=[*groups.values()], **asked)

    if len(sites.names) < FEWEST_MASKED:
        each = [answer["tables"] for answer in sites.each(coarse).values()]
        tables = [
            pooled([own for own in of_group if own.any()]) for of_group in np.swapaxes(each, 0, 1)
        ]
    else:
        found = sites.sum(FineLifeTables(groups=[*groups.values()], **asked))
        tables = [*map(_joined, found["events"], found["censored"])]
    own = {}
    if len(sites.names) > 1 and not sites.config.egress.is_masked:
        told = sites.each(CoarseLifeTables(groups=[*EVERYONE.values()], **asked))
        own = _by_site({name: answer["tables"][0] for name, answer in told.items()}, coarse.grid)
    of_groups = {name: Curve.of(t, coarse.grid) for name, t in zip(groups, tables, strict=True)}
    return {"groups": _plain(of_groups), "sites": _plain(own)}


def _joined(events: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """A group that is withheld has no curve."""
    if np.isnan(events).any() or np.isnan(censored).any():
        return np.zeros((4, events.shape[1]))
    fine = Intervals(events[0], censored[0], events[2] + halfway(events[0], censored[0]))
    return coarsened(fine, np.array([events[1], censored[1]]))


def _by_site(tables: dict[str, np.ndarray], grid: np.ndarray) -> dict[str, Curve]:
    """If one site alone withholds a time, so does the smallest other, or totals would tell it."""
    is_told = np.array([table[0, :-1] > 0 for table in tables.values()])
    sizes = np.array([table[1:3].sum() for table in tables.values()])
    for step in np.flatnonzero((~is_told).sum(0) == 1) if len(tables) >= FEWEST_MASKED else ():
        is_told[np.where(is_told[:, step], sizes, np.inf).argmin(), step] = False
    curves = {name: Curve.of(table, grid) for name, table in tables.items()}
    both = zip(curves.items(), is_told, strict=True)
    return {name: curve.at(np.isin(curve.times, [0, *grid[own]])) for (name, curve), own in both}


def _plain(curves: dict[str, Curve]) -> Curves:
    return {name: vars(curve) for name, curve in curves.items() if len(curve.times) > 1}
