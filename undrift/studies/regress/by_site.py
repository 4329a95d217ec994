"""Who is included at each site, and whether the sites' own estimates agree."""

import itertools
from typing import Any

import numpy as np

from strategies.queries.regression.by_site import Inclusion, OwnEstimates
from strategies.queries.suppression import with_complements
from task.files import Arrays
from undrift.statistics.meta_analysis import random_effects
from undrift.studies.backend import Sites
from undrift.studies.regress.fitting import PooledFit
from undrift.studies.regress.terms import Design

Facts = dict[str, Any]


def inclusion(
    sites: Sites, design: Design, fitted: int
) -> tuple[dict[str, Facts], dict[str, int | None]]:
    """Return each site's counts, and all sites' empty cells by column. None is withheld."""
    query = Inclusion(model=design.model)
    titles = [design.variables.columns[name].title for name in design.model.required]

    def by_column(counts: np.ndarray) -> dict[str, int | None]:
        return {title: _count(count) for title, count in zip(titles, counts, strict=True) if count}

    if sites.config.egress.is_masked:
        return {name: {"rows": n} for name, n in sites.rows.items()}, by_column(
            sites.sum(query)["missing"]
        )
    told = sites.each(query)
    events = np.array([answer["events"] for answer in told.values()])
    if np.isnan(events).sum() == 1 and (events > 0).any():  # or the total would give it away
        events[np.where(events > 0, events, np.inf).argmin()] = np.nan
    _withhold_complements(told, sites, fitted)
    facts = {
        name: {
            "rows": sites.rows[name],
            "fitted": _count(answer["fitted"]),
            "fits_most": bool(answer["fits_most"]),
            "missing": by_column(answer["missing"]),
            "events": _count(own) if design.model.has_events else None,
        }
        for (name, answer), own in zip(told.items(), events, strict=True)
    }
    return facts, by_column(np.sum([answer["missing"] for answer in told.values()], 0))


def _withhold_complements(told: dict[str, Arrays], sites: Sites, fitted: int) -> None:
    """All can see the total of rows left out, so more sites' parts go with a withheld one."""
    left_out = np.array([sites.rows[name] - answer["fitted"] for name, answer in told.items()])
    is_withheld = np.isnan(left_out)
    rest = sum(sites.rows.values()) - fitted - np.nansum(left_out)
    parts = np.where(is_withheld, rest / max(1, is_withheld.sum()), left_out)
    hidden = with_complements(is_withheld, parts / sites.config.policy.min_rows)
    for answer in itertools.compress(told.values(), hidden & ~is_withheld):
        answer["fitted"] = np.array(np.nan)
        answer["missing"] = np.where(answer["missing"], np.nan, 0)


def own_estimates(pooled: PooledFit) -> dict[str, Arrays]:
    """Under secure aggregation there are none."""
    model, sites = pooled.design.model, pooled.sites
    if sites.config.egress.is_masked:
        return {}
    query = OwnEstimates(
        model=model,
        has_intercept=pooled.design.variables.formula.has_intercept or bool(model.strata),
        is_robust=pooled.is_robust,
        slopes=np.ascontiguousarray(pooled.fit.values[:, pooled.slopes]),
    )
    return sites.each(query)


def agreement(pooled: PooledFit, own: dict[str, Arrays]) -> list[Facts]:
    """For each outcome and term: the sites' estimates, and their meta-analysis."""
    design, found = pooled.design, []
    for place in np.ndindex(len(design.outcome.names), len(design.terms)):
        each = {
            name: {"coefficient": told["values"][place], "std_error": told["errors"][place]}
            for name, told in own.items()
            if told["errors"][place] > 0
        }
        facts: Facts = {
            "outcome": design.outcome.names[place[0]],
            "term": design.terms[place[1]].name,
        }
        facts["sites"] = each
        if meta := random_effects(*np.reshape([[*e.values()] for e in each.values()], (-1, 2)).T):
            names = ("low", "high", "new_low", "new_high", "i_squared", "p_value")
            facts["random_effects"] = {"coefficient": meta.mean, "tau_squared": meta.between}
            facts["random_effects"] |= {name: getattr(meta, name) for name in names}
        found.append(facts)
    return found


def _count(value: float | np.ndarray) -> int | None:
    return None if np.isnan(value) else round(float(value))
