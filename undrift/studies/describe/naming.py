"""Give the categories that a run reads as one a single name, in the case that the files have."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from task.data.profile import Profile
from task.data.signature import Signature, key
from task.data.spellings import Spellings, common_spellings, same_number


def with_shown_names(
    profiles: Mapping[str, Profile], signatures: Iterable[Signature]
) -> dict[str, Profile]:
    cased: dict[str, dict[str, str]] = defaultdict(dict)
    for column in (column for signature in signatures for column in signature.columns):
        for name in column.cased:
            cased[key(column.name)].setdefault(name.lower(), name)
    held = defaultdict(list)
    for profile in profiles.values():
        for name, variable in profile.variables.items():
            held[name, variable.is_label].append(variable.counts or {})
    shown = {}
    for (name, is_label), sites in held.items():
        names = sorted(set().union(*sites))
        common = common_spellings(sites, same_number if is_label else Spellings(names).meaning)
        shown[name] = {n: cased[name].get(common.get(n, n), common.get(n, n)) for n in names}
    return {site: _renamed(profile, shown) for site, profile in profiles.items()}


def _renamed(profile: Profile, shown: Mapping[str, Mapping[str, str]]) -> Profile:
    variables = {
        name: replace(v, counts=v.counts and {shown[name][n]: c for n, c in v.counts.items()})
        for name, v in profile.variables.items()
    }
    return replace(profile, variables=variables)
