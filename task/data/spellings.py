"""The spellings that one category takes on its way through spreadsheets and databases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from task.data.signature import key

TRUE = ("1", "true", "yes", "t", "y", "wahr", "vrai", "verdadero", "vero", "waar")
FALSE = ("0", "false", "no", "f", "n", "falsch", "faux", "falso", "onwaar")
_NUMBER = re.compile(r"\+?(-?)0*(\d+?)(?:[.,](?=\d)(\d*?)0*)?", re.ASCII)


def is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name))


def is_truth(name: str) -> bool:
    return same_number(key(name)) in TRUE + FALSE


def same_number(name: str) -> str:
    """Return one form for 06000, 6000 and 6000.0. Any other name stays as it is."""
    if not (parts := _NUMBER.fullmatch(name)):
        return name
    sign, whole, fraction = parts.groups()
    return f"{sign}{whole}.{fraction}" if fraction else sign + whole


def common_spellings(
    files: Sequence[Collection[str]], meaning: Callable[[str], str] = same_number
) -> dict[str, str]:
    """Where one file writes 2 and another 2.0, and none has both, map the longer to the shorter."""
    groups: dict[str, set[str]] = {}
    for name in sorted(set().union(*files)):
        groups.setdefault(meaning(name), set()).add(name)
    held, renamed = [*map(set, files)], dict[str, str]()
    for group in groups.values():
        if len(group) > 1 and all(len(group & file) < 2 for file in held):
            shortest, *others = sorted(group, key=lambda name: (len(name), name))
            renamed |= dict.fromkeys(others, shortest)
    return renamed


def spelt_as(names: Sequence[str], known: Collection[str]) -> list[str]:
    """Return labels as the `known` ones write them, which may be 1 for 1.0."""
    spellings = {same_number(name): name for name in known} | {name: name for name in known}
    return [spellings.get(name, spellings.get(same_number(name), name)) for name in names]


class Spellings:
    """Finds a name among categories: as it is, or else the only one that means the same."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.is_binary = bool(names) and all(map(is_truth, names))
        """Whether all are yes or no. In any other column, F is not false."""
        meanings = [*map(self.meaning, names)]
        counts = Counter(meanings)
        self._exact = {name: place for place, name in enumerate(names)}
        self.by_meaning = {m: place for place, m in enumerate(meanings) if counts[m] == 1}

    def meaning(self, name: str) -> str:
        name = same_number(key(name))
        if self.is_binary and name in TRUE + FALSE:
            return "1" if name in TRUE else "0"
        return name

    def find(self, name: str) -> int | None:
        return self._exact.get(name, self.by_meaning.get(self.meaning(name)))

    def twins(self) -> tuple[str, str] | None:
        """Return two names that may mean the same."""
        seen: dict[str, str] = {}
        for name in self.names:
            plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
            if (other := seen.setdefault(self.meaning(plain.rstrip(".")), name)) != name:
                return other, name
        return None
