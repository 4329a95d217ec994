"""Whether a method's mean risk at each site is the share of events that the site has."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from task.files import Arrays
from undrift.statistics.intervals import ERROR_RATE, Variance

TOLERANCE = 0.03


class Risk(NamedTuple):
    rows: float
    observed: float
    expected: float

    @property
    def gap(self) -> float:
        return abs(self.expected - self.observed)


def tallies_of(splits: Iterable[Arrays]) -> dict[int, Arrays]:
    """Sum each site's tally over the splits' details."""
    tallies = defaultdict[int, Arrays](dict)
    for key, sums in (pair for details in splits for pair in details.items()):
        if key.startswith("tally."):
            _, site, part = key.split(".", 2)
            tallies[int(site)][part] = tallies[int(site)].get(part, 0) + sums
    return dict(sorted(tallies.items()))


def risks(splits: Iterable[Arrays]) -> dict[int, Risk]:
    """Return each site's over its tested rows. Only an outcome of two classes has any."""
    found = {}
    for site, tally in tallies_of(splits).items():
        if "calibration" in tally and "counts" in tally and tally["counts"].shape[-1] == 2:
            rows, expected, observed = tally["calibration"].sum(1).tolist()
            if round(rows):
                found[site] = Risk(rows, observed / rows, expected / rows)
    return found


def miscalibrated(sites: dict[int, Risk]) -> list[int]:
    """Return the sites, worst first, whose gap is over the tolerance and beyond chance."""

    def is_off(risk: Risk) -> bool:
        variance = Variance(risk.expected * (1 - risk.expected) / risk.rows)
        chance = variance.margin(ERROR_RATE / len(sites)) + 1 / (2 * risk.rows)  # events are whole
        return risk.gap > max(TOLERANCE, chance)

    return sorted((n for n in sites if is_off(sites[n])), key=lambda n: -sites[n].gap)
