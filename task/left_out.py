"""Word a summary's `left_out`: for each test score, the sites that are too small to be in it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from conf.validation import counted, listed

UNNAMED = "?"
"""Stands for a site whose name secure aggregation hides."""


def worded_sites(sites: Sequence[str], most: int = 3) -> str:
    return counted(len(sites), "site") if UNNAMED in sites or len(sites) > most else listed(sites)


def whom_left_out(summary: Mapping[str, Any], scores: Iterable[str | None]) -> str:
    """Return text such as `auroc/f1 without va`, or none if these scores lack no site."""
    left_out, names = summary.get("left_out") or {}, defaultdict[str, list[str]](list)
    for name in dict.fromkeys(name for name in scores if name and name in left_out):
        names[worded_sites(left_out[name])].append(name)
    return ", ".join(f"{'/'.join(own)} without {sites}" for sites, own in names.items())
