"""Agree the names of labels and categories from their union, which tells nobody whose they are."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from pydantic import TypeAdapter

from conf.errors import BadInputError
from task.data import features
from task.data.agreement import common_classes
from task.data.signature import Signature, absent_everywhere, find_twins, key, sort_classes
from task.data.spellings import FALSE, TRUE, Spellings

_Entry = tuple[Literal["labels", "order", "absent", "column", "folded", "cased"], str, list[str]]
_LOOSEST = Spellings([TRUE[0], FALSE[0]])


def without_names(signature: Signature) -> Signature:
    columns = [
        column.model_copy(
            update={"categories": column.categories and [], "is_folded": False, "cased": []}
        )
        for column in signature.columns
    ]
    bare = signature.model_copy(update={"classes": [], "absent": []})
    return bare.with_columns(columns) if columns else bare


def entries_of(signature: Signature) -> list[str]:
    """Return what `without_names` leaves out, as texts."""
    classes = signature.classes
    entries: list[_Entry] = [("labels", "", names) for names in _alike(classes)]
    entries += [("absent", setting, []) for setting in signature.absent]
    if classes != sort_classes(set(classes)):  # a setting or a loader has chosen the order
        entries.append(("order", "", classes))
    for column in signature.columns:
        entries += [("column", key(column.name), n) for n in _alike(column.categories or [])]
        entries += [("cased", key(column.name), [name]) for name in column.cased]
    entries += [("folded", key(c.name), []) for c in signature.columns if c.is_folded]
    return [json.dumps(entry, ensure_ascii=False) for entry in entries]


def _alike(names: Iterable[str]) -> Iterator[list[str]]:
    """Spellings that one site tells apart, such as 2 and 02, must not be taken for one name."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[_LOOSEST.meaning(name)].append(name)
    yield from groups.values()


def with_names(bare: Signature, holders: Mapping[str, int], sites: int) -> Signature:
    """Return what `agree` would, given how many of the `sites` have each entry.

    Raises a ValueError if an entry is not one.
    """
    read, groups, order = TypeAdapter(_Entry).validate_json, defaultdict(list), None
    for text, count in sorted(holders.items()):
        kind, subject, names = read(text)
        groups[kind, subject].append(names)
        if kind == "absent" and count == sites:
            raise absent_everywhere(subject)
        if kind == "order" and count == sites:
            order = names
    classes = order or common_classes(groups["labels", ""])
    if twins := find_twins(classes):
        raise BadInputError(
            f"the sites' labels {twins[0]!r} and {twins[1]!r} differ only in case or spacing"
        )
    columns = [
        column
        if column.categories is None
        else column.model_copy(
            update={"categories": features.common_categories(groups["column", key(column.name)])}
        )
        for column in bare.columns
    ]
    columns = [c.folded() if ("folded", key(c.name)) in groups else c for c in columns]
    columns = [c.with_case(name for [name] in groups["cased", key(c.name)]) for c in columns]
    named = bare.model_copy(update={"classes": classes})
    return named.with_columns(columns) if columns else named
