"""Find a column that a site gives in other units.

A change of unit moves a whole distribution and keeps its shape, by a ratio that is often a known
one. Other patients seldom do all that. The more a column's title and size say of what it is, the
less exact the match must be.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from conf.schema import Steps
from conf.schema.rules import Scale
from task.data.profile import Variable
from task.findings.finding import Finding
from task.findings.quantities import FACTORS, QUANTITIES, Quantity, Unit, quantity_of

FEWEST, FEWEST_TO_MATCH = 10, 20
NEAR, APART, FAR_APART = 1.5, 2.0, 4.0
"""Distances between medians, in standard deviations."""
LARGE_RATIO, HUGE_RATIO = 5, 50
_QUARTILE = 0.6745
"""Of the standard normal distribution."""


class Spread(NamedTuple):
    """A column's quartiles, and the rows behind them."""

    low: float
    median: float
    high: float
    rows: float

    @classmethod
    def of(cls, variable: Variable) -> Self | None:
        """Where quartiles are withheld or tied, they follow from the mean and deviation."""
        mean, sd, rows = variable.mean, variable.sd, variable.filled
        if variable.counts is not None or variable.levels or not (rows >= FEWEST and sd > 0):
            return None
        low, median, high = variable.quartiles.tolist()
        if low < high:
            return cls(low, median, high, rows)
        if mean < sd / 2:
            return cls(mean - _QUARTILE * sd, mean, mean + _QUARTILE * sd, rows)
        growth = 1 + (sd / mean) ** 2  # as if it were log-normal
        median, step = mean / math.sqrt(growth), math.exp(_QUARTILE * math.sqrt(math.log(growth)))
        return cls(median / step, median, median * step, rows) if step > 1 else None

    @property
    def size(self) -> float:
        """It grows with the unit's ratio, even if the column is centred."""
        return abs(self.low) + abs(self.high)

    def converted(self, scale: Scale) -> "Spread":
        low, median, high = (value * scale.times + scale.plus for value in self[:3])
        return Spread(low, median, high, self.rows)


class Gap(NamedTuple):
    """Between two spreads: on a log scale, if both are positive."""

    distance: float
    """Of the medians, in standard deviations."""
    widening: float
    """The logarithm of the ratio of the wider to the narrower."""
    error: float
    """About the standard error of either."""

    @classmethod
    def of(cls, first: Spread, second: Spread) -> Self:
        scale = math.log if min(first.low, second.low) > 0 else float
        a, b = (
            max(1e-300, scale(s.high) - scale(s.low)) / (2 * _QUARTILE) for s in (first, second)
        )
        distance = abs(scale(first.median) - scale(second.median)) / math.hypot(a, b) * math.sqrt(2)
        error = 1.2 * math.sqrt(1 / first.rows + 1 / second.rows)
        return cls(distance, abs(math.log(a) - math.log(b)), error)

    def has_same_shape(self, slack: float) -> bool:
        return self.widening <= slack + 3 * self.error


class Usual(NamedTuple):
    spread: Spread
    is_shared: bool = True
    """False if the sites are scattered, so that one more odd site is no surprise."""

    @classmethod
    def among(cls, spreads: Sequence[Spread]) -> Self:
        """Pool the sites that are near the middle one. Of two, that is the larger, or the first."""
        order = sorted(range(len(spreads)), key=lambda place: spreads[place].size)
        central = order[(len(order) - 1) // 2], order[len(order) // 2]
        middle = spreads[max(central, key=lambda place: (spreads[place].rows, -place))]
        gaps = ((each, Gap.of(each, middle)) for each in spreads)
        near = np.array(
            [each for each, gap in gaps if gap.distance < NEAR and gap.has_same_shape(1)]
        )
        low, median, high = np.average(near[:, :3], 0, near[:, 3]).tolist()
        return cls(Spread(low, median, high, near[:, 3].sum()), 2 * len(near) + 1 >= len(spreads))


class Match(NamedTuple):
    finding: Finding
    is_sure: bool
    """If not, other patients are the likelier cause at a site whose other columns differ too."""


def other_units(title: str, own: Spread, usual: Usual) -> Match | None:
    before, named = Gap.of(own, usual.spread), quantity_of(title)
    matches = []
    for quantity in ([named] if named else QUANTITIES) if before.distance >= APART else ():
        for here, there, scale in conversions(quantity):
            after = Gap.of(own.converted(scale), usual.spread)
            size = usual.spread.median * there.times + there.plus
            is_usual = quantity.usual[0] <= size <= quantity.usual[1]
            if is_sure := bool(named) and is_usual:
                fits = after.distance <= min(2.5, before.distance / 3) and after.has_same_shape(0.5)
                fits = fits or _fits_only_as(here, there, own.median, quantity)
            else:
                fits = (
                    quantity.units[0] in (here, there) if named else is_usual and _is_small(scale)
                )
                fits = fits and usual.is_shared
                fits = fits and _is_exact(after, own, usual.spread, 0.3 if named else 0.0)
            if fits:
                finding = converting(title, here, there, scale, is_guess=not named)
                matches.append((after.distance, Match(finding, is_sure or scale.plus != 0)))
    if matches:
        return min(matches, key=lambda match: match[0])[1]
    return _by_ratio(title, own, usual.spread, before, named) if usual.is_shared else None


def conversions(quantity: Quantity) -> Iterator[tuple[Unit, Unit, Scale]]:
    for here, there in itertools.permutations(quantity.units, 2):
        times, plus = here.times / there.times, (here.plus - there.plus) / there.times
        yield here, there, Scale(times=float(f"{times:.6g}"), plus=float(f"{plus:.6g}"))


def converting(title: str, here: Unit, there: Unit, scale: Scale, is_guess: bool) -> Finding:
    why = f"seems to be in {here.name}, and not in {there.name}"
    rule = Steps(scale={title: scale})
    return Finding(kind="units", column=title, why=why, rule=rule, is_guess=is_guess)


def _fits_only_as(here: Unit, there: Unit, median: float, quantity: Quantity) -> bool:
    """No group of patients is 700 years old, however unlike the others it is."""
    low, high = quantity.usual
    as_given = median * there.times + there.plus
    is_impossible = as_given > 2 * high or (as_given < low / 2 and not quantity.varies_widely)
    return is_impossible and low <= median * here.times + here.plus <= high


def _is_small(scale: Scale) -> bool:
    """A larger ratio stands out whatever the column is, so it needs no guess at that."""
    return 1 / LARGE_RATIO < scale.times < LARGE_RATIO


def _is_exact(after: Gap, own: Spread, usual: Spread, slack: float) -> bool:
    is_near = after.distance <= max(0.15, slack + 3 * after.error)
    return min(own.rows, usual.rows) >= FEWEST_TO_MATCH and is_near and after.has_same_shape(0.1)


def _by_ratio(
    title: str, own: Spread, usual: Spread, before: Gap, named: Quantity | None
) -> Match | None:
    least = HUGE_RATIO if named and named.varies_widely else LARGE_RATIO
    if min(own.low, usual.low) > 0:
        ratio = usual.median / own.median
        if before.distance < FAR_APART or not before.has_same_shape(0.3):
            return None
    else:  # with zeros or both signs, only the widths can be compared
        ratio, least = (usual.high - usual.low) / (own.high - own.low), HUGE_RATIO
        if (
            not 1e-15 < ratio < 1e15
            or Gap.of(own.converted(Scale(times=ratio)), usual).distance > 1
        ):
            return None
    if not least <= (size := max(ratio, 1 / ratio)) < 1e15:
        return None
    known = min(FACTORS, key=lambda factor: abs(math.log(factor / size)))
    factor = known if abs(math.log(known / size)) < 0.25 else float(f"{size:.2g}")
    rule = Steps(scale={title: Scale(times=factor if ratio > 1 else float(f"{1 / factor:.6g}"))})
    why = f"is about {factor:g} times {'smaller' if ratio > 1 else 'larger'} than elsewhere"
    finding = Finding(
        kind="units", column=title, why=f"{why}, as if in other units", rule=rule, is_guess=True
    )
    return Match(finding, size >= HUGE_RATIO)
