"""Find numbers that stand for "not known": a code such as -999, or a column filled with one."""

import math
import re
from collections.abc import Sequence

import numpy as np

from conf.schema import Steps
from task.data.profile import Variable
from task.findings.finding import Finding
from task.findings.quantities import words_of
from task.readers.tables.rare_values import is_usual_mark

_NINES = (99, 999, 9999, 99999, 999999, 99.9, 999.9, 888, 8888, 998, 9998)
CODES = np.array([*_NINES, *(-code for code in _NINES), -88, -77, -98, -9, -8, -7, -1, 0, 9])
FEWEST, SEVERAL, MANY = 10, 5, 50
_PLACE = re.compile(r"(hosp(ital)?|site|cent(er|re)|clinic|country) ?(id|no|nr|num|number|code)?")


def codes_in(values: np.ndarray) -> np.ndarray:
    """Return whether each of `CODES` is among the sorted `values`, and lies apart from the rest."""
    counts = values.searchsorted(CODES, "right") - values.searchsorted(CODES)
    flags = np.zeros(len(CODES), bool)
    # A small number is an ordinary value unless it is at an end.
    ordinary = values[~np.isin(values, CODES[(np.abs(CODES) > 9) & (counts > 0)])]
    for place in np.flatnonzero(counts):
        rest = ordinary[ordinary != CODES[place]]
        if len(rest) >= FEWEST:
            flags[place] = _is_apart(CODES[place], counts[place], rest)
    return flags


def _is_apart(code: float, count: int, rest: np.ndarray) -> bool:
    low, high = rest[0], rest[-1]
    if code > 0:
        if count < SEVERAL:  # a skewed measurement has a long tail
            return bool(code > 9 and code > 4 * max(high, -low))
        return bool(code - high > (high - low) / 2 and code > 1.6 * high and (code > 9 or low >= 0))
    if code == 0:  # which the other sites must confirm, since many amounts can be none
        quartile, median, upper = rest[[len(rest) // 4, len(rest) // 2, 3 * len(rest) // 4]]
        is_narrow = 0 < 2 * (upper - quartile) < median and low > median / 4
        return bool(count >= max(SEVERAL, len(rest) / 50) and is_narrow and median > 9)
    if low < 0:
        return bool(code < -9 and low - code > 2 * (high - low))
    if code < -9:
        return True
    is_heaped = count > 3 * np.count_nonzero(rest == low) and len(np.unique(rest)) > FEWEST
    return bool(count >= SEVERAL and (code < -1 or is_heaped))


def missing_codes(own: Variable, zero_is_rare: bool) -> Finding | None:
    """`zero_is_rare` is whether the other sites show 0 to be no ordinary value."""
    codes = {code: rows for code, rows in own.codes.items() if code or zero_is_rare}
    if not codes:
        return None
    names = [f"{code:g}" for code in codes]
    why = f"has {' and '.join(names)}, far from its other values, as if for a missing one"
    rule, rows = Steps(missing={own.title: names}), sum(codes.values())
    if any(math.isnan(count) and not is_usual_mark(f"{code:g}") for code, count in codes.items()):
        why += ", in too few rows for a rule. Have the site empty those cells, or accept them"
        setting = f"task.accept=[{own.title}]"
        return Finding(kind="missing_code", column=own.title, why=why, setting=setting)
    evidence = "" if math.isnan(rows) else f"{100 * rows / own.filled:.2g}% of its values"
    return Finding(kind="missing_code", column=own.title, why=why, rule=rule, evidence=evidence)


def varies(variable: Variable) -> bool:
    return variable.sd > 0 if variable.counts is None else len(variable.counts) > 1


def constant(own: Variable, others: Sequence[Variable]) -> Finding | None:
    """`others` are the sites at which it varies. One category or one flag for all may be real."""
    if own.is_label or own.sd != 0 or not own.filled >= FEWEST:
        return None
    if _PLACE.fullmatch(" ".join(words_of(own.title))):  # a site may be one hospital
        return None
    measured = [each for each in others if each.counts is None and not each.is_binary]
    if not measured or any(f"{own.mean:g}" in each.levels for each in measured):
        return None
    if not _is_unlikely(own, measured):
        return None
    value = f"{own.mean:.15g}"
    why = f"is always {value}, and varies elsewhere, as if it had not been recorded"
    return Finding(
        kind="constant", column=own.title, why=why, rule=Steps(missing={own.title: [value]})
    )


def _is_unlikely(own: Variable, others: Sequence[Variable]) -> bool:
    """Whether the other sites' rows would hardly all have this one value."""
    for other in others:
        low, _, high = other.quartiles
        if math.isnan(low):  # a heap of zeros makes a deviation large beside the mean
            if other.filled >= FEWEST and abs(own.mean - other.mean) < other.sd and not own.mean:
                return False
        elif own.mean in (low, high) and (low == high or own.filled < MANY):
            return False
    return own.filled >= 2 * FEWEST or all(abs(own.mean - o.mean) > 2 * o.sd for o in others)
