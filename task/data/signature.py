"""What a model needs to know of its data, and what all clients must agree on."""

import math

from conf.schema import Settings


class Column(Settings):
    """A table's column, summarised without its rows."""

    name: str
    categories: list[str] | None = None
    """None for a column of numbers."""
    count: int = 0
    """Cells that are not empty."""
    mean: float = 0.0
    sd: float = 0.0

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class Signature(Settings):
    classes: list[str]
    """Empty where the target is a number."""
    shape: list[int]
    """Of one example; for text, the size of the vocabulary."""
    encoding: str = ""
    """A digest of the tokenizer, if there is one."""
    columns: list[Column] = []  # noqa: RUF012
    """A table's features, in order."""
    targets: list[Column] = []  # noqa: RUF012
    """The numbers to predict."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)


def sort_classes(names: set[str]) -> list[str]:
    """Order labels as numbers if they all are, otherwise as text."""
    try:
        if all(math.isfinite(float(name)) for name in names):
            return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        pass
    return sorted(names)


def find_twins(classes: list[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in case or spacing, and so are probably one."""
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(" ".join(name.split()).casefold(), name)) != name:
            return other, name
    return None
