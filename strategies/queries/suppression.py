"""Which values too few people stand behind, and which more must go so that totals hide them."""

import numpy as np

from strategies.queries.base import Query, Site
from task.files import Arrays

_ENOUGH = 1 - 1e-4
"""Shares of a threshold are rounded when they are masked."""


def support_of(query: Query, site: Site) -> Arrays:
    """Return the people behind each value, as a multiple of the site's threshold."""
    given = query.support(site)
    if unknown := given.keys() - query.support_shapes().keys():
        raise ValueError(f"support() names {sorted(unknown)}, which shapes() does not")
    return {
        name: np.asarray(given[name] if name in given else site.examples.count_people())
        / site.min_rows
        for name in query.support_shapes()
    }


def withheld(query: Query, support: Arrays) -> Arrays:
    """Return flags in the shapes of `support`, for the arrays that lose any value."""
    flags = {name: (people > 0) & (people < _ENOUGH) for name, people in support.items()}
    return {
        name: thin
        if query.is_whole or name in query.independent
        else with_complements(thin, support[name])
        for name, thin in flags.items()
        if thin.any()
    }


def with_complements(thin: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Withhold the next smallest cells, until each line hides none, or two and enough people."""
    hidden, is_changed = np.array(thin), True
    while is_changed:
        is_changed = False
        for axis in range(hidden.ndim):
            flags, sizes = np.moveaxis(hidden, axis, -1), np.moveaxis(people, axis, -1)
            spare = np.where(flags | (sizes <= 0), np.inf, sizes)
            count = flags.sum(-1)
            is_open = (count == 1) | ((count > 1) & ((sizes * flags).sum(-1) < _ENOUGH))
            is_next = np.arange(flags.shape[-1]) == spare.argmin(-1)[..., None]
            is_next &= is_open[..., None] & np.isfinite(spare)
            flags |= is_next
            is_changed |= bool(is_next.any())
    return hidden
