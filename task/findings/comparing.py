"""Compare each site's profile with what is usual among the sites."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from task.data.profile import Profile, Variable
from task.data.signature import key
from task.findings import codes
from task.findings.codings import Coding, coding_of, other_coding
from task.findings.finding import Finding
from task.findings.renaming import renamed
from task.findings.units import NEAR, Gap, Spread, Usual, other_units

Sites = Mapping[str, Variable]
"""One column, by site."""


def compare(profiles: Mapping[str, Profile]) -> list[Finding]:
    """Return the findings in the order of the sites."""
    tables = {site: dict(profile.variables) for site, profile in profiles.items()}
    found = [*renamed(tables)]
    for finding in found:  # so that its units and its coding are compared too
        [(old, new)], table = finding.rule.rename.items(), tables[finding.site]
        table[key(new)] = replace(table.pop(key(old)), title=new)
    columns: dict[str, dict[str, Variable]] = defaultdict(dict)
    for site, table in tables.items():
        for name, variable in table.items():
            if variable.filled != 0:
                columns[name][site] = variable
    signs = Signs()
    for sites in columns.values():
        _check_numbers(sites, signs)
        signs.sure += _codings(sites)
    places = {site: place for place, site in enumerate(profiles)}
    return sorted(found + signs.findings(), key=lambda finding: places[finding.site])


class Signs:
    """Findings, of which the doubtful ones are dropped at a site that has other patients."""

    def __init__(self) -> None:
        self.sure: list[Finding] = []
        self._doubtful: list[Finding] = []
        self._unlike: set[str] = set()

    def findings(self) -> list[Finding]:
        return self.sure + [each for each in self._doubtful if each.site not in self._unlike]

    def add(self, site: str, finding: Finding | None, is_sure: bool = True) -> None:
        if finding:
            (self.sure if is_sure else self._doubtful).append(
                finding.model_copy(update={"site": site})
            )

    def check_units(self, site: str, title: str, own: Spread, usual: Usual) -> None:
        if match := other_units(title, own, usual):
            evidence = f"median {own.median:.4g}, against {usual.spread.median:.4g}"
            self.add(site, match.finding.model_copy(update={"evidence": evidence}), match.is_sure)
        elif Gap.of(own, usual.spread).distance > NEAR:
            self._unlike.add(site)


def _check_numbers(sites: Sites, signs: Signs) -> None:
    varying = [variable for variable in sites.values() if codes.varies(variable)]
    measured = [each for each in varying if each.filled >= codes.MANY and each.counts is None]
    without_zeros = sum(0 not in each.codes and each.quartiles[0] > 0 for each in measured)
    spreads = {}
    for site, variable in sites.items():
        if finding := codes.missing_codes(variable, 2 * without_zeros >= max(1, len(measured))):
            signs.add(site, finding)
        elif not codes.varies(variable) and 2 * len(varying) >= len(sites):
            signs.add(site, codes.constant(variable, varying))
        if not sum(variable.codes.values()) > variable.filled / 5 and (own := _spread(variable)):
            spreads[site] = own
    if len(spreads) > 1:
        usual = Usual.among([*spreads.values()])
        for site, own in spreads.items():
            signs.check_units(site, sites[site].title, own, usual)


def _spread(variable: Variable) -> Spread | None:
    """A few codes hardly move the quartiles, but they do move the mean."""
    return None if variable.codes and np.isnan(variable.quartiles).any() else Spread.of(variable)


def _codings(sites: Sites) -> Iterator[Finding]:
    """The usual coding is that of most sites, then that of most rows, then the one from 0."""
    codings = {site: coding_of(variable) for site, variable in sites.items()}
    groups = defaultdict(list)
    for site, coding in codings.items():
        groups[coding.is_numeric, frozenset(coding.shares)].append(site)
    kinds = Counter(coding.is_numeric for coding in codings.values())

    def weight(way: tuple[bool, frozenset[str]]) -> tuple[float, ...]:
        rows = np.nansum([sites[site].filled for site in groups[way]])
        return kinds[way[0]], len(way[1]) > 1, len(groups[way]), "0" in way[1], rows

    if len(groups) < 2:
        return
    is_numeric, names = way = max(groups, key=weight)
    shares = {
        n: float(np.median([codings[s].shares[n] for s in groups[way]])) for n in sorted(names)
    }
    # A site with only some of the usual values agrees too.
    beyond = [site for site, coding in codings.items() if not coding.shares.keys() <= names]
    ways = Counter(frozenset(codings[site].shares) for site in beyond)
    agreeing = len(groups[way]) if len(ways) < max(2, len(groups[way])) else 0
    for site, own in codings.items():
        if finding := other_coding(sites[site], own, Coding(shares, is_numeric), agreeing):
            yield finding.model_copy(update={"site": site})
