"""Short names for methods, for legends and a paper's table."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from conf.overrides import as_arguments
from conf.schema import Config
from task.targets import find_target, is_ours
from undrift.report.gathering import DEFAULT_PARTS, Flat, Methods

_PLAIN = {
    "FedAvg": "FedAvg: in each round the sites train, and the server averages their models.",
    "Scaffold": "SCAFFOLD: FedAvg, with each site's steps corrected for its drift from the others.",
}
"""For those whose first line is only a citation."""
_HOW_PRIVATE = ("privacy.noise", "privacy.epsilon", "privacy.max_epsilon")


def describe_method(config: Config) -> str:
    """Say what a method does, by the first line of its strategy's documentation, and its parts."""
    kind = find_target(config.strategy["_target_"])
    text = (inspect.getmodule(kind) if is_ours(kind) else kind).__doc__ or kind.__name__
    words = [_PLAIN.get(kind.__name__) or text.strip().partition("\n")[0].rstrip(".") + "."]
    if config.refit.name == "ridge":
        words.append(
            "Its last layer is also solved for exactly, by ridge regression on sums that the sites "
            "send (refit=ridge)."
        )
    if config.personal.finetune:
        words.append("Each site then goes on training that model on its own rows.")
    return " ".join(words)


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
