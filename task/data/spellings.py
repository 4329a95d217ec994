"""The spellings that one category takes on its way through spreadsheets and databases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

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
