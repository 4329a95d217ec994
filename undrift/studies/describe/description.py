"""What `undrift describe` has learnt, and the content of description.json."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conf import formats
from task.data.partitions import skew
from task.data.profile import Profile, Variable
from task.files import as_json
from task.findings.codes import MANY
from task.findings.finding import Finding
from undrift.studies.describe.pooling import standardised_difference

_LARGE = 0.8
"""Of a standardised difference, by Cohen's convention."""


class LeftOut(NamedTuple):
    """A column that is not described, and the sites that are the cause."""

    column: str
    reason: str
    sites: list[str]


@dataclass(frozen=True)
class Description:
    sites: Mapping[str, Profile]
    """Empty under secure aggregation."""
    total: Profile
    site_count: int
    findings: Sequence[Finding] = ()
    image_shape: Sequence[int] = ()
    is_checked: bool = True
    """Whether findings were looked for."""
    sitting_out: Sequence[str] = ()
    """The sites with too few people to tell anything."""
    left_out: Sequence[LeftOut] = ()

    def column(self, name: str) -> dict[str, Variable]:
        """Return it by site. Where a site lacks it, it is missing in every row."""
        total = self.total.variables[name]
        counts: dict[str, float] | None = None if total.counts is None else {}
        return {
            site: own.variables.get(name) or Variable(total.title, False, 0, own.rows, counts)
            for site, own in self.sites.items()
        }

    @functools.cached_property
    def differences(self) -> dict[str, dict[str, float]]:
        """Standardised, by column and then site."""
        return {
            name: {site: standardised_difference(v, total) for site, v in self.column(name).items()}
            for name, total in self.total.variables.items()
        }

    @functools.cached_property
    def withholders(self) -> dict[str, int]:
        """How many sites withheld a count or the mean, by column."""
        return {
            name: sum(map(_withholds, self.column(name).values())) for name in self.total.variables
        }

    @property
    def constant(self) -> list[str]:
        """Where a column that varies at most sites has one value, and is no finding."""
        found, places = {(f.site, f.column) for f in self.findings}, []
        for name, total in self.total.variables.items():
            large = {site: own for site, own in self.column(name).items() if own.filled >= MANY}
            alone = [s for s, own in large.items() if own.sd == 0 or len(own.counts or ()) == 1]
            alone = [site for site in alone if abs(self.differences[name][site]) > _LARGE]
            if 2 * len(alone) <= len(large) and not total.is_label:
                places += [f"{total.title} at {s}" for s in alone if (s, total.title) not in found]
        return places

    @property
    def label_skew(self) -> float | None:
        for name, label in self.total.variables.items():
            if label.is_label and label.counts and len(self.sites) > 1:
                own = [site.counts or {} for site in self.column(name).values()]
                counts = np.nan_to_num([[each.get(n, 0) for n in label.counts] for each in own])
                return skew(counts) if counts.any() else None
        return None

    def document(self) -> dict[str, Any]:
        sites = {name: _sizes(own) for name, own in self.sites.items()}
        pooled = _sizes(self.total)
        for name, total in self.total.variables.items():
            pooled["columns"][total.title] = _column(total, self.total.rows)
            if self.sites:
                pooled["columns"][total.title]["withheld_at"] = self.withholders[name]
            for site, own in self.column(name).items():
                sites[site]["columns"][total.title] = _column(own, self.sites[site].rows) | {
                    "standardised_difference": self.differences[name][site]
                }
        untold = Profile(math.nan, math.nan, {}, math.nan)
        for site in self.sitting_out if self.sites else ():
            sites[site] = _sizes(untold)
            for total in self.total.variables.values():
                counts = None if total.counts is None else dict[str, float]()
                sites[site]["columns"][total.title] = _column(Variable("", counts=counts), math.nan)
        findings = [
            {"kind": f.kind, "site": f.site, "column": f.column, "fix": f.fix}
            | {"message": f.message, "is_guess": f.is_guess}
            for f in self.findings
        ]
        document = {"format_version": formats.DESCRIPTION, "sites": sites, "pooled": pooled}
        document["not_described"] = [each._asdict() for each in self.left_out]
        shape = {"image_shape": [*self.image_shape]} if self.image_shape else {}
        return as_json(document | shape | {"label_skew": self.label_skew, "findings": findings})


def counts_of(variable: Variable) -> dict[str, float]:
    return variable.counts or {}


def _withholds(variable: Variable) -> bool:
    told = [variable.mean] if variable.counts is None and variable.filled else []
    return any(map(math.isnan, [variable.missing, *told, *counts_of(variable).values()]))


def _count(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def _sizes(profile: Profile) -> dict[str, Any]:
    sizes = {name: _count(getattr(profile, name)) for name in ("rows", "people", "no_outcome")}
    return sizes | {"columns": {}}


def _column(variable: Variable, rows: float) -> dict[str, Any]:
    missing = {"missing": variable.missing / rows if rows else math.nan}
    if variable.counts is None:
        return missing | {"mean": variable.mean, "sd": variable.sd, "quartiles": variable.quartiles}
    return missing | {"counts": {name: _count(n) for name, n in counts_of(variable).items()}}
