"""Find a category or a label that a site codes or spells in its own way."""

import difflib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from conf.schema import Steps
from conf.validation import listed
from task.data.profile import LEVELS, Variable
from task.data.signature import OTHER, key, sort_classes
from task.data.spellings import FALSE, TRUE, Spellings, is_number, same_number
from task.findings.finding import Finding, Kind
from task.findings.quantities import words_of

MOST_PAIRED = 6
FEMALE = ("f", "female", "woman", "women", "w", "girl", "weiblich", "frau", "femme", "mujer")
MALE = ("m", "male", "man", "men", "boy", "männlich", "mann", "homme", "hombre")
_YES = (*TRUE, "positive", "pos", "present", "ja", "oui", "si", "dead", "died")
_NO = (*FALSE, "negative", "neg", "absent", "nein", "non", "alive", "survived")
COMMON_NAMES = frozenset([*LEVELS, *FEMALE, *MALE, *_YES, *_NO])
_SEX = {"sex", "gender", "male", "female", "geschlecht", "sexe", "sexo"}

Shares = Mapping[str, float]
"""By name. NaN where it is not known."""


class Coding(NamedTuple):
    """The values of a column at a site, or at those that agree."""

    shares: Shares
    is_numeric: bool
    """Whether they were read as amounts, and not as names."""


def coding_of(variable: Variable) -> Coding:
    """A column of many numbers has no shares."""
    if variable.counts is not None and not variable.events:
        total = variable.filled or math.nan
        return Coding({n: c / total for n, c in variable.counts.items() if n != OTHER}, False)
    shares = dict.fromkeys(variable.levels, math.nan)
    if variable.counts is None and len(shares) == 2:
        low, high = variable.levels
        upper = (variable.mean - float(low)) / (float(high) - float(low))
        shares = {low: 1 - upper, high: upper}
    return Coding(shares, variable.counts is None)


def is_sex(title: str, names: Collection[str]) -> bool:
    keys = {*map(key, names)}
    return bool(_SEX & {*words_of(title)} or (keys & {*FEMALE} and keys & {*MALE}))


def other_coding(variable: Variable, own: Coding, usual: Coding, agreeing: int) -> Finding | None:
    """`agreeing` counts the other sites if they all have the `usual` values, and is otherwise 0."""
    title, is_label = variable.title, variable.is_label
    if own.is_numeric != usual.is_numeric and is_sex(title, ()):  # privacy may hide the values
        own, usual = _or_usual_sexes(own), _or_usual_sexes(usual)
    # What a run reads as one value is no difference.
    is_mixed, meaning = own.is_numeric != usual.is_numeric, same_number
    if not (is_label or is_mixed):
        meaning = Spellings([*own.shares, *usual.shares]).meaning
    here, there = ({*map(meaning, coding.shares)} for coding in (own, usual))
    new = sort_classes({name for name in own.shares if meaning(name) not in there})
    lacked = sort_classes({name for name in usual.shares if meaning(name) not in here})
    if not (new or is_mixed):
        return None
    is_disjoint = not here & there
    codes, is_guess = _by_meaning(title, new, lacked, is_disjoint)
    is_paired = 1 < len(here) == len(there) <= MOST_PAIRED and not codes
    if is_paired and all(map(is_number, here | there)) and not is_mixed:
        if agreeing and (len(here) == 2 or (is_label and agreeing > 1)):
            codes, is_guess = _shifted(own.shares, usual.shares), True
    elif is_paired and is_disjoint:
        has_numbers = all(map(is_number, here)) or all(map(is_number, there))
        if is_mixed or (agreeing and has_numbers) or (agreeing > 1 and not is_label):
            codes, is_guess = _by_share(own.shares, usual.shares), True
    events = {*map(key, variable.events)}
    if events and all((old in events) == (new in events) for old, new in codes.items()):
        return None
    if not codes and not is_mixed:
        return None
    kind: Kind = "coding" if is_mixed or any(map(is_number, here | there)) else "spelling"
    kind = "label_coding" if is_label else kind
    if not codes:
        words = ["numbers", "text"] if own.is_numeric else ["text", "numbers"]
        why = "has {}, and {} elsewhere. Write a recode rule, or leave it out".format(*words)
        return Finding(kind=kind, column=title, why=why, setting=f"task.ignore=[{title}]")
    why = f"has {_quoted(codes)} where {_quoted(codes.values())} are usual"
    why = why.replace(" are usual", " is usual") if len(codes) == 1 else why
    rule = Steps(recode={title: codes})
    return Finding(kind=kind, column=title, why=why, rule=rule, is_guess=is_guess)


def _or_usual_sexes(coding: Coding) -> Coding:
    shares = coding.shares or dict.fromkeys("12" if coding.is_numeric else "fm", math.nan)
    return Coding(shares, coding.is_numeric)


def _quoted(names: Iterable[str]) -> str:
    return listed([name if is_number(name) else repr(name[:40]) for name in names], 4)


def _by_meaning(
    title: str, new: Sequence[str], lacked: Sequence[str], is_disjoint: bool
) -> tuple[dict[str, str], bool]:
    """Pair names that say the same. Where some names are shared, only sure likenesses count."""
    groups: list[Collection[str]] = [_YES, _NO]
    names = [*new, *lacked]
    if is_guess := is_sex(title, names) and not {*map(key, names)} <= {*_YES, *_NO}:
        # ISO 5218 has 1 for a man and 2 for a woman, and an indicator is most often of men.
        is_of_women = "female" in words_of(title)
        groups = [(*FEMALE, "1" if is_of_women else "0", "2"), (*MALE, "0" if is_of_women else "1")]
        is_guess = any(map(is_number, names))
    elif not is_disjoint:  # beside 2 and 3, 1 is not yes
        groups = [[name for name in group if not is_number(name)] for group in groups]

    def are_synonyms(a: str, b: str) -> bool:
        is_grouped = any(key(a) in group and key(b) in group for group in groups)
        return _bare(a) == _bare(b) or (is_grouped and not (is_number(a) and is_number(b)))

    codes = _pairs(new, lacked, are_synonyms)
    if is_disjoint and len(new) > 1 and len(codes) < len(new):
        rest = [name for name in new if name not in codes]
        codes |= _pairs(rest, [n for n in lacked if n not in codes.values()], _are_alike)
        if len(codes) < 2 or 2 * len(codes) <= len(new):
            return {}, False
    return {name: codes[name] for name in new if name in codes}, is_guess


def _pairs(
    new: Sequence[str], lacked: Sequence[str], match: Callable[[str, str], bool]
) -> dict[str, str]:
    if len(new) * len(lacked) > 2500:  # such columns hold names of places, and not codes
        return {}
    found = {name: [other for other in lacked if match(name, other)] for name in new}
    return {name: others[0] for name, others in found.items() if len(others) == 1}


def _bare(name: str) -> str:
    """Without case, accents, and the marks between words. A sign is kept: A+ is not A-."""
    plain = "".join(
        c for c in unicodedata.normalize("NFKD", key(name)) if not unicodedata.combining(c)
    )
    return re.sub(r"(?<=[^\W\d])[-\s_./]+(?=\w)|\.$", "", plain)


def _are_alike(a: str, b: str) -> bool:
    """One shortens the other, or they differ in a letter or two."""
    short, long = sorted(map(_bare, (a, b)), key=len)
    if re.search(r"\d", short + long):
        return False
    if len(words_of(a)) == len(words_of(b)) > 1:  # ward a is not ward b, nor stage i stage ii
        return False
    if long.startswith(short):
        return len(long) > len(short) + 1
    return difflib.SequenceMatcher(None, short, long).ratio() >= 0.85


def _shifted(own: Shares, usual: Shares) -> dict[str, str]:
    """Counting from 1 and not from 0, or writing -1 for 0. Other numbers may be other classes."""
    here, there = sort_classes({*own}), sort_classes({*usual})
    ways = [[str(n + start) for n in range(len(here))] for start in (0, 1)] + [["-1", "1"]]
    if any([*map(same_number, names)] not in ways for names in (here, there)):
        return {}
    return {a: b for a, b in _by_share(own, usual).items() if same_number(a) != same_number(b)}


def _by_share(own: Shares, usual: Shares) -> dict[str, str]:
    """Pair them in their order, unless another pairing fits their shares far better."""
    here, there = sort_classes({*own}), tuple(sort_classes({*usual}))

    def misfit(order: Sequence[str]) -> float:
        return sum(abs(own[old] - usual[new]) for old, new in zip(here, order, strict=True)) / 2

    best = min(itertools.permutations(there), key=misfit)
    is_better = misfit(best) < 0.1 and misfit(there) > misfit(best) + 0.2
    return dict(zip(here, best if is_better else there, strict=True))
