"""Give sites that read their own files one order of labels and columns, or name a misfit."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from conf.errors import BadInputError
from conf.validation import listed
from task.data import features
from task.data.signature import (
    OTHER,
    Column,
    Signature,
    find_twins,
    key,
    refuse_absent,
    sort_classes,
)
from task.data.spellings import common_spellings

Held = TypeVar("Held")


def agree(sites: Mapping[str, Signature]) -> Signature:
    """`sites` are by what messages call them. The columns have as yet no statistics."""
    first = next(iter(sites.values()))
    refuse_absent(list(sites.values()))
    if odd := _odd_one(sites, lambda site: site.encoding):
        raise BadInputError(f"{odd[0]}: its tokenizer differs from {odd[1]}'s")
    if odd := _odd_one(
        sites, lambda site: (() if site.columns else tuple(site.shape), len(site.targets))
    ):
        raise BadInputError(f"{odd[0]}: its examples differ in shape from {odd[1]}'s")
    # A site may have too few rows to tell what the others can.
    counters = {key(title): title for site in sites.values() for title in site.row_numbers}
    dates = {key(title): title for site in sites.values() for title in site.dates}
    unreadable = {key(title): title for site in sites.values() for title in site.unreadable}
    left_out = counters | dates | unreadable
    columns = _columns(
        {
            who: {key(c.name): c for c in site.columns if key(c.name) not in left_out}
            for who, site in sites.items()
        }
    )
    agreed = Signature(
        classes=_classes({who: site.classes for who, site in sites.items()}),
        shape=first.shape,
        encoding=first.encoding,
        row_numbers=[*counters.values()],
        has_numeric_time=any(site.has_numeric_time for site in sites.values()),
        dates=[*dates.values()],
        unreadable=[*unreadable.values()],
        steps=first.steps,
        targets=[
            *map(features.merged, zip(*(site.targets for site in sites.values()), strict=True))
        ],
    )
    return agreed.with_columns(columns) if columns else agreed


def _columns(sites: Mapping[str, Mapping[str, Column]]) -> list[Column]:
    holders = Counter(name for own in sites.values() for name in own)
    for who, own in sites.items():
        if own and len(sites) > 1 and all(holders[name] == 1 for name in own):
            raise BadInputError(f"{who}: no other site has any of its columns, {listed([*own])}")
        if lacking := [name for name in holders if name not in own]:
            logging.getLogger("undrift").warning(
                "%s lacks the columns %s, which count as missing there", who, listed(lacking)
            )
    columns = []
    for name in holders:
        held = {who: own[name] for who, own in sites.items() if name in own}
        kinds = {who: column.categories is None for who, column in held.items() if column.count}
        if odd := _odd_one(kinds, lambda is_numeric: is_numeric):
            here, there = ("numbers", "text") if kinds[odd[0]] else ("text", "numbers")
            raise BadInputError(
                f"{odd[0]}: column '{held[odd[0]].name}' holds {here}, and at {odd[1]} {there}; "
                "recode one side with task.harmonize, or name it in task.ignore"
            )
        columns.append(features.merged([*held.values()]))
    return columns


def _classes(sites: Mapping[str, list[str]]) -> list[str]:
    classes = next(iter(sites.values()))
    if any(own != classes for own in sites.values()):
        classes = common_classes([*sites.values()])
    if twins := find_twins(classes):
        first_at, second_at = (next(who for who in sites if name in sites[who]) for name in twins)
        raise BadInputError(f"{second_at}: its label {twins[1]!r} is {twins[0]!r} at {first_at}")
    return classes


def common_classes(sites: Sequence[list[str]]) -> list[str]:
    if any(key(name) == OTHER != name for own in sites for name in own):  # it takes the rare ones
        sites = [[name for name in own if name != OTHER] for own in sites]
    renamed = common_spellings(sites)
    for name in list(renamed)[:1]:
        logging.getLogger("undrift").warning(
            "The sites' labels %r and %r are read as one class", name, renamed[name]
        )
    return sort_classes({renamed.get(name, name) for own in sites for name in own})


def _odd_one(
    sites: Mapping[str, Held], trait: Callable[[Held], Hashable]
) -> tuple[str, str] | None:
    """Return a site whose trait is not the commonest, and one whose is."""
    traits = {who: trait(held) for who, held in sites.items()}
    if len(counts := Counter(traits.values())) < 2:
        return None
    usual = counts.most_common(1)[0][0]
    odd = next(who for who, own in traits.items() if own != usual)
    return odd, next(who for who, own in traits.items() if own == usual)
