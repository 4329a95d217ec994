"""Short names for methods, for legends and a paper's table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from conf.overrides import as_arguments
from undrift.report.gathering import DEFAULT_PARTS, Flat, Methods

_HOW_PRIVATE = ("privacy.noise", "privacy.epsilon", "privacy.max_epsilon")


def short_names(methods: Methods) -> dict[str, str]:
    return _named({label: runs[0].part(of_problem=False) for label, runs in methods.items()})


def but_for_privacy(methods: Methods) -> dict[str, list[str]]:
    """Group the labels of methods that differ only in how private they are, under a name."""
    groups = defaultdict(list)
    for label, runs in methods.items():
        part = {k: v for k, v in runs[0].part(of_problem=False).items() if k not in _HOW_PRIVATE}
        groups[json.dumps(part, sort_keys=True)].append(label)
    names = _named({labels[0]: json.loads(part) for part, labels in groups.items()})
    return {names[labels[0]]: labels for labels in groups.values()}


def _named(parts: Mapping[str, Flat]) -> dict[str, str]:
    """Name each by its strategy and parts, and by other settings only where those leave a tie."""
    plain = {label: _plain_name(part, parts.values()) for label, part in parts.items()}
    names: dict[str, str] = {}
    for label, part in parts.items():
        twins = [other for each, other in parts.items() if plain[each] == plain[label]]
        own = {
            key.rpartition(".")[2]: value
            for key, value in part.items()
            if value is not None and any(twin.get(key) != value for twin in twins)
        }
        name = " ".join([plain[label], *as_arguments(own)])
        names[label] = label if name in names.values() else name
    return names


def _plain_name(part: Flat, parts: Iterable[Flat]) -> str:
    words = [str(part["strategy.name"])]
    for key, usual in DEFAULT_PARTS.items():
        if (value := part.get(key, usual)) != usual and any(p.get(key) != value for p in parts):
            setting = key.rpartition(".")[2]
            words.append(f"+{value if setting == 'name' else setting}")
    return " ".join(words)
