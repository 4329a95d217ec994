"""The total of the sites' profiles, and each site's standardised difference from the others.

All of it follows from what the sites told, so a withheld cell cannot be had by subtraction.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from task.data.profile import PROBABILITIES, QUARTILES, Profile, Variable
from task.data.signature import OTHER

COVERED = 0.9
"""The share of a column's values whose sites must tell quantiles, for the total to have any."""
FEW = 10
_FINE = (np.arange(400) + 0.5) / 400


def pooled(profiles: Collection[Profile]) -> Profile:
    rows, columns = sum(profile.rows for profile in profiles), defaultdict(list)
    for profile in profiles:
        for name, variable in profile.variables.items():
            columns[name].append((profile.rows, variable))
    variables = {}
    for name, held in columns.items():
        missing = [rows - sum(own for own, _ in held), *(_missing(*each) for each in held)]
        variables[name] = _pooled([variable for _, variable in held], _sum(missing))
    # A column that only some sites have still comes before the label.
    variables = dict(sorted(variables.items(), key=lambda item: item[1].is_label))
    people, no_outcome = zip(*((p.people, p.no_outcome) for p in profiles), strict=True)
    return Profile(rows, _sum(people), variables, _sum(no_outcome))


def _sum(counts: Sequence[float]) -> float:
    """Withheld counts are left out, unless they are all that there is."""
    return float(np.nansum(counts) or np.sum(counts))


def _missing(rows: float, site: Variable) -> float:
    """A site that tells nothing at all of a column has hardly any values in it."""
    is_silent = math.isnan(site.quartiles[1]) if site.counts is None else not site.counts
    if math.isnan(site.missing) and math.isnan(site.filled) and is_silent and rows > FEW:
        return rows - FEW
    return site.missing


def _pooled_counts(sites: Sequence[Variable], missing: float) -> Variable:
    cells, untold = defaultdict(list), defaultdict[str, float](float)
    for site in sites:
        for name, count in (site.counts or {}).items():
            cells[name].append(count)
            untold[name] += np.nan_to_num(site.filled) if math.isnan(count) else 0
    for site in (site for site in sites if (site.counts or {}).get(OTHER)):
        for name in cells.keys() - (site.counts or {}).keys():  # it may be among the rare ones
            untold[name] += np.nan_to_num(site.filled)
    filled = _sum([site.filled for site in sites])
    return Variable(
        sites[0].title,
        sites[0].is_label,
        filled,
        missing,
        {name: _sum(counts) for name, counts in cells.items()},
        is_set=sites[0].is_set,
        among={name: filled - rows for name, rows in untold.items()},
    )


def _pooled(sites: Sequence[Variable], missing: float) -> Variable:
    """Where some sites have numbers and others text, it pools the commoner kind."""
    first, filled = sites[0], [site for site in sites if site.filled != 0] or sites
    numeric = [site for site in filled if site.counts is None]
    if 2 * len(numeric) <= len(filled):
        named = [site for site in filled if site.counts is not None]
        return _pooled_counts(named, missing)
    if not (told := [site for site in numeric if math.isfinite(site.mean)]):
        return Variable(first.title, first.is_label, _sum([s.filled for s in numeric]), missing)
    counts, means, sds = np.array([(site.filled, site.mean, site.sd) for site in told]).T
    mean = np.average(means, weights=counts) if np.ptp(means) else means[0]
    squares = (counts - 1) @ sds**2 + counts @ (means - mean) ** 2
    sd = math.sqrt(squares / max(1, counts.sum() - 1))
    return Variable(
        first.title, first.is_label, counts.sum(), missing, None, mean, sd, _quantiles(told)
    )


def _quantiles(sites: Sequence[Variable]) -> np.ndarray:
    """Mix the sites' distributions, each taken to be even between its quantiles."""
    told = [site for site in sites if not np.isnan(site.quartiles).any()]
    found = np.full(len(PROBABILITIES), np.nan)
    if len(sites) == 1:
        return sites[0].quantiles
    if sum(site.filled for site in told) < COVERED * sum(site.filled for site in sites):
        return found
    values = np.concatenate([_resampled(site.quantiles) for site in told])
    order, weights = values.argsort(), np.repeat([site.filled for site in told], len(_FINE))
    ranks = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    found[QUARTILES] = np.interp(PROBABILITIES[QUARTILES], ranks, values[order])
    known = [site.quantiles[~np.isnan(site.quantiles)] for site in told]
    is_whole = [np.mean(np.unique(quantiles) % 1 == 0) > 0.5 for quantiles in known]
    return (
        found.round() if np.average(is_whole, weights=weights[:: len(_FINE)]) > COVERED else found
    )


def _resampled(quantiles: np.ndarray) -> np.ndarray:
    """Each tail goes on as the step before it does."""
    at, known = PROBABILITIES[~np.isnan(quantiles)], quantiles[~np.isnan(quantiles)]
    ends = 2 * known[0] - known[1], 2 * known[-1] - known[-2]
    return np.interp(_FINE, [0, *at, 1], [ends[0], *known, ends[1]])


def standardised_difference(own: Variable, total: Variable) -> float:
    """Return the gap to all other sites together, over the root of the two sides' mean variance.

    For categories it is Yang and Dalton's Mahalanobis distance between shares, which has no sign.
    """
    rest = total.filled - own.filled
    if (own.counts is None) != (total.counts is None) or own.is_set or not rest > 1:
        return math.nan
    if own.counts is not None and total.counts is not None:
        told = {name: count for name, count in own.counts.items() if not math.isnan(count)}
        if not (told and own.filled):
            return math.nan
        here = np.array([*told.values()])
        others = np.array([total.among.get(name, total.filled) for name in told]) - own.filled
        if not (others > 0).all():
            return math.nan
        there = (np.array([total.counts[name] for name in told]) - here) / others
        # The last cell is all that the site withholds or lacks.
        shares = here / own.filled, there / max(1, there.sum())
        a, b = (np.append(each, max(0, 1 - each.sum())) for each in shares)
        divergence = float(np.sum(2 * (a - b) ** 2 / np.maximum(a + b, 1e-12)))
        return math.sqrt(divergence / (1 - divergence / 4)) if divergence < 4 - 1e-9 else math.inf
    gap = (own.mean - total.mean) * total.filled / rest
    squares = total.sd**2 * (total.filled - 1) - own.sd**2 * (own.filled - 1)
    squares -= gap**2 * own.filled * rest / total.filled
    variance = (own.sd**2 + max(0, squares) / (rest - 1)) / 2
    if variance <= 1e-12 * total.sd**2:
        return math.copysign(math.inf, gap) if total.sd else 0.0
    return gap / math.sqrt(variance)
