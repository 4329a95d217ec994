"""What a site can find alone, against the total of all sites or against `task.schema`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conf.schema import Facts, Steps
from conf.schema.policy import MIN_ROWS
from conf.schema.rules import Scale
from task.data.profile import Profile, Variable
from task.data.signature import key
from task.data.spellings import Spellings
from task.findings import codes
from task.findings.codings import Coding, coding_of, other_coding
from task.findings.comparing import Signs
from task.findings.finding import Finding
from task.findings.quantities import quantity_of
from task.findings.renaming import is_same_name, renaming
from task.findings.units import FEWEST, Spread, Usual, conversions, converting

_EDGE = 0.1
"""Of a schema's range."""


def against_total(own: Profile, total: Mapping[str, Variable]) -> list[Finding]:
    """The site takes itself out of the total, which leaves the other sites as one."""
    signs = Signs()
    for name, variable in own.variables.items():
        if variable.filled == 0:
            continue
        rest = _without(total[name], variable) if name in total else Variable("")
        has_zeros = not rest.mean > 1.2 * rest.sd  # or else nothing is known of the others
        signs.add("", codes.missing_codes(variable, zero_is_rare=not has_zeros))
        if not rest.filled >= FEWEST:
            continue
        if not codes.varies(variable) and codes.varies(rest):
            signs.add("", codes.constant(variable, [rest]))
        signs.add("", _coding(variable, rest))
        if not variable.codes and (spread := _by_moments(variable)) and (usual := Spread.of(rest)):
            signs.check_units("", variable.title, spread, Usual(usual))
    return signs.findings()


def against_schema(
    own: Profile, schema: Mapping[str, Facts], unlisted: Sequence[str]
) -> list[Finding]:
    """`own` has its categories as the file writes them. `unlisted` are the file's other columns."""
    signs = Signs()
    for name, variable in own.variables.items():
        for title in unlisted if variable.filled == 0 else ():
            if is_same_name(title, variable.title):
                signs.add("", renaming(title, variable.title, is_guess=False))
        if not (facts := schema.get(name)) or not variable.filled >= FEWEST:
            continue
        if facts.categories:
            signs.add("", _unlisted_names(variable, facts.categories))
        elif variable.counts is None:
            _check_range(variable, facts, signs)
    return signs.findings()


def one_sided(findings: Sequence[Finding], rows: Mapping[str, int]) -> list[Finding]:
    """Where both sides of a difference take themselves for odd, only the smaller must change."""
    sides: dict[str, dict[object, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        for scale in finding.rule.scale.values():
            sides[key(finding.column)][scale.times > 1].append(finding)
        for recoded in finding.rule.recode.values():
            sides[key(finding.column)][frozenset(recoded)].append(finding)
    usual = [
        max(ways.values(), key=lambda side: (len(side), sum(rows[f.site] for f in side)))
        for ways in sides.values()
        if len(ways) > 1 and sum(map(len, ways.values())) == len(rows)
    ]
    return [finding for finding in findings if not any(finding in side for side in usual)]


def _without(total: Variable, own: Variable) -> Variable:
    filled = total.filled - own.filled
    if total.counts is not None:
        mine = own.counts or {}
        # A few may be left of its own, since its statistics merge its small cells.
        left = {name: count - mine.get(name, 0) for name, count in total.counts.items()}
        return replace(
            total, filled=filled, counts={n: c for n, c in left.items() if not c < MIN_ROWS}
        )
    if not (filled > 1 and own.counts is None):
        return Variable(total.title)
    mean = (total.mean * total.filled - own.mean * own.filled) / filled
    whole = total.sd**2 * (total.filled - 1)
    squares = whole - own.sd**2 * (own.filled - 1)
    squares -= (own.mean - mean) ** 2 * own.filled * filled / total.filled
    sd = math.sqrt(squares / (filled - 1)) if squares > 1e-12 * whole else 0.0
    rest = Variable(total.title, filled=filled, missing=0, mean=mean, sd=sd)
    for low in (0, 1):  # two neighbouring values show in the mean and deviation
        if sd and replace(rest, mean=mean - low).is_binary:
            return replace(rest, levels=(str(low), str(low + 1)))
    return rest


def _coding(variable: Variable, rest: Variable) -> Finding | None:
    """Where other sites write as this one does, the names that it lacks must be the commoner."""
    own, usual = coding_of(variable), coding_of(rest)
    if variable.events:  # of which the total knows only how many there are
        return None
    if own.is_numeric != usual.is_numeric or not (own.shares and usual.shares):
        return None
    if own.shares.keys() < usual.shares.keys():
        lacked = {n: share for n, share in usual.shares.items() if n not in own.shares}
        if sum(lacked.values()) * rest.filled < (rest.filled + variable.filled) / 2:
            return None
        return other_coding(variable, own, Coding(lacked, False), agreeing=0)
    return other_coding(variable, own, usual, agreeing=2)


def _by_moments(variable: Variable) -> Spread | None:
    """The other side of the comparison has no quartiles, so both are judged without."""
    return Spread.of(replace(variable, quantiles=np.full_like(variable.quantiles, np.nan)))


def _unlisted_names(variable: Variable, listed: Sequence[str]) -> Finding | None:
    """A schema's names stand for all their spellings, as Yes does for y."""
    names, find = listed if variable.is_label else [*map(key, listed)], Spellings(listed).find
    shares = coding_of(variable).shares.items()
    own = {name if (n := find(name)) is None else names[n]: share for name, share in shares}
    usual = Coding(dict.fromkeys(names, math.nan), False)
    return other_coding(variable, Coding(own, False), usual, agreeing=2)


def _check_range(variable: Variable, facts: Facts, signs: Signs) -> None:
    assert facts.min is not None
    assert facts.max is not None
    title, low, high = variable.title, facts.min, facts.max
    outside = {code: rows for code, rows in variable.codes.items() if not low <= code <= high}
    if finding := codes.missing_codes(replace(variable, codes=outside), zero_is_rare=True):
        signs.add("", finding)
    elif (low, high) == (0, 1) and variable.levels:
        usual = Coding({"0": math.nan, "1": math.nan}, True)
        signs.add("", other_coding(variable, coding_of(variable), usual, agreeing=2))
    elif variable.sd == 0 and not low <= variable.mean <= high:
        why = "has one value only, outside task.schema's range, as if it had not been recorded"
        rule = Steps(missing={title: [f"{variable.mean:.15g}"]})
        signs.add("", Finding(kind="constant", column=title, why=why, rule=rule))
    elif own := Spread.of(variable):
        before = len(signs.sure)
        if facts.mean is not None and facts.sd:
            stated = Spread.of(Variable(title, filled=1e9, mean=facts.mean, sd=facts.sd))
            if stated:
                signs.check_units("", title, own, Usual(stated))
        if len(signs.sure) == before:
            signs.add("", _out_of_range(title, own, low, high))


def _out_of_range(title: str, own: Spread, low: float, high: float) -> Finding | None:
    named, edge = quantity_of(title), _EDGE * (high - low)
    is_outside = own.low > high or own.high < low
    is_at_edge = own.high < low + edge and not (named is None or named.varies_widely)
    if not (is_outside or is_at_edge):
        return None
    fitting = [
        (abs(moved.median - (low + high) / 2), converting(title, here, there, scale, False))
        for here, there, scale in (conversions(named) if named else ())
        if low + edge < (moved := own.converted(scale)).median < high - edge
    ]
    if fitting:
        return min(fitting, key=lambda fit: fit[0])[1]
    ratio = (low + high) / 2 / own.median if own.median else 0
    if not (is_outside and 1e-15 < ratio < 1e15):
        return None
    why = "lies mostly outside task.schema's range, as if in other units"
    rule = Steps(scale={title: Scale(times=float(f"{ratio:.1g}"))})
    return Finding(kind="units", column=title, why=why, rule=rule, is_guess=True)
