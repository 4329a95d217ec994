"""Find two columns that are probably one, under a name that only some sites use."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from conf.schema import Steps
from task.data.profile import Variable
from task.findings.codings import coding_of, is_sex
from task.findings.finding import Finding
from task.findings.quantities import quantity_of, words_of
from task.findings.units import Gap, Spread

MOST_PARTIAL = 200
"""With more columns that only some sites have, the sites simply hold different things."""
_FILLERS = re.compile(
    r"(m|u|µ|mc|n|p)?(g|mol)(d?l|ml)?|d?l|ml|kg|lbs?|cm|mm|mmhg|kpa|in|at|of|per|pct|years?|yrs?"
    r"|months?|days?|value|level|result|serum|blood|plasma|patient|pt|body|total|baseline|code"
)


def renamed(sites: Mapping[str, Mapping[str, Variable]]) -> Iterator[Finding]:
    holders = defaultdict(list)
    for site, variables in sites.items():
        for name, variable in variables.items():
            if variable.filled != 0 and not variable.is_label:
                holders[name].append(site)
    partial = {name: {*own} for name, own in holders.items() if len(own) < len(sites)}
    if len(partial) > MOST_PARTIAL:
        return
    order = sorted(partial, key=lambda name: (-len(partial[name]), len(name)))
    first = {name: sites[holders[name][0]][name] for name in order}
    taken: set[str] = set()
    for place, name in enumerate(order):
        for usual in order[:place]:
            if usual in taken or partial[name] & partial[usual]:
                continue
            if (is_guess := _likeness(first[name], first[usual], len(order) == 2)) is None:
                continue
            finding = renaming(first[name].title, first[usual].title, is_guess)
            yield from (finding.model_copy(update={"site": site}) for site in holders[name])
            taken.add(name)
            partial[usual] |= partial[name]
            break


def renaming(old: str, new: str, is_guess: bool) -> Finding:
    why, rule = f"seems to be called '{old}' there", Steps(rename={old: new})
    return Finding(kind="renamed", column=new, why=why, rule=rule, is_guess=is_guess)


def is_same_name(a: str, b: str) -> bool:
    """Whether they differ only in punctuation, order, a unit, or words that say nothing."""
    first, second = _stems(a), _stems(b)
    is_same = "".join(first) == "".join(second) or sorted(first) == sorted(second)
    is_same |= {*first, *second} <= {"sex", "gender"}
    return bool(first and second) and is_same and _numbers(a) == _numbers(b)


def _stems(title: str) -> list[str]:
    first, *rest = words_of(title) or [""]
    kept = [word for word in rest if not _FILLERS.fullmatch(word)]
    return kept if kept and len(first) > 1 and _FILLERS.fullmatch(first) else [first, *kept]


def _numbers(title: str) -> list[str]:
    return re.findall(r"\d+", title)


def _likeness(a: Variable, b: Variable, is_only_pair: bool) -> bool | None:
    """Return None for two things, and otherwise whether it is only a guess that they are one."""
    if is_same_name(a.title, b.title):
        return False
    if _numbers(a.title) != _numbers(b.title):  # x1 is not x2
        return None
    if is_sex(a.title, a.counts or ()) and is_sex(b.title, b.counts or ()):
        return True
    short, long = sorted(("".join(_stems(each.title)) for each in (a, b)), key=len)
    is_near = len(short) > 2 and (
        short in long or difflib.SequenceMatcher(None, short, long).ratio() >= 0.9
    )
    is_kin = (quantity := quantity_of(a.title)) is not None and quantity is quantity_of(b.title)
    if (first := Spread.of(a)) and (second := Spread.of(b)):
        gap = Gap.of(first, second)
        if (is_near or is_kin) and gap.distance < 1 and gap.has_same_shape(0.4):
            return True
        # Unrelated columns are alike only if they are centred, or share a scale that starts at 0.
        is_telling = first.low > first.high - first.low
        is_same = gap.distance < 0.5 and gap.has_same_shape(0.0)
        return True if is_only_pair and is_telling and is_same else None
    here, there = ({*coding_of(each).shares} for each in (a, b))
    is_alike = here == there and (a.counts is None) == (b.counts is None)
    is_telling = is_only_pair and len(here) > 2 and a.counts is not None
    return True if is_alike and (is_near or is_telling) else None
