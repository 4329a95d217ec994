"""Parameter groups: named sets of a model's tensors, each shared, kept at the client, or frozen."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
from torch import nn

from conf.errors import BadInputError
from task.models.weights import Layout, Weights

MODES = ("shared", "kept", "frozen")
KINDS = ("body", "head", "norm", "buffers")
"""The groups that every model has, though some may be empty. Any other name is a pattern."""
_NORMS = (
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)


class Group:
    """Some of a model's tensors, and where they lie in each field of `Weights`."""

    def __init__(self, layout: Layout, names: Collection[str]) -> None:
        self.names = frozenset(names)
        self._is_whole = len(self.names) == sum(map(len, layout.names.values()))
        self.spans: dict[str, list[slice]] = {}
        for field, listed in layout.names.items():
            sizes = (tensor.numel() for tensor in layout.tensors(field))
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            self.spans[field] = [
                slice(*ends) for name, ends in zip(listed, bounds, strict=True) if name in names
            ]

    @classmethod
    def named(cls, layout: Layout, *names: str) -> Self:
        return cls(layout, {member for name in names for member in _members(layout, name)})

    def __bool__(self) -> bool:
        return bool(self.names)

    def size(self, field: str = "trainable") -> int:
        return sum(span.stop - span.start for span in self.spans[field])

    def take(self, vector: np.ndarray, field: str = "trainable") -> np.ndarray:
        """Return the group's values in a vector that has all of the field's."""
        return np.concatenate([vector[:0], *(vector[span] for span in self.spans[field])])

    def of(self, weights: Weights) -> Weights:
        """Return the group's values in each field."""
        if self._is_whole:
            return weights
        return Weights(*(self.take(vector, field) for field, vector in weights._asdict().items()))

    def put(self, vector: np.ndarray, values: np.ndarray, field: str = "trainable") -> np.ndarray:
        """Return a copy of `vector` with the group's `values` in their places."""
        whole, start = np.array(vector, np.result_type(vector, values)), 0
        for span in self.spans[field]:
            whole[span] = values[start : (start := start + span.stop - span.start)]
        return whole


@dataclass(frozen=True)
class Groups:
    """Every tensor is in exactly one of these."""

    shared: Group
    kept: Group
    frozen: Group
    unkept: Group
    """The shared and the frozen, which are what the server sends."""

    @classmethod
    def of(cls, layout: Layout, modes: Mapping[str, str]) -> Self:
        """Where groups overlap, the later one decides. What none names is shared."""
        mode_of = dict.fromkeys(itertools.chain(*layout.names.values()), "shared")
        for name, mode in modes.items():
            if mode not in MODES:
                raise BadInputError(
                    f"the group '{name}' is '{mode}', not one of {', '.join(MODES)}"
                )
            mode_of |= dict.fromkeys(_members(layout, name), mode)
        shared, kept, frozen = ({n for n in mode_of if mode_of[n] == mode} for mode in MODES)
        return cls(*(Group(layout, names) for names in (shared, kept, frozen, shared | frozen)))


def _members(layout: Layout, group: str) -> set[str]:
    model, every = layout.model, set(itertools.chain(*layout.names.values()))
    # A tied tensor is listed under its first name, and belongs to a group by any of them.
    first: dict[int, str] = {}
    aliases = {
        alias: first.setdefault(id(tensor), alias)
        for named in (model.named_parameters, model.named_buffers)
        for alias, tensor in named(remove_duplicate=False)
    }

    def matching(pattern: str) -> set[str]:
        patterns = (pattern, f"{pattern}.*")
        return {aliases[a] for a in aliases if any(fnmatchcase(a, p) for p in patterns)}

    match group:
        case "head" if layout.head:
            return every & matching(layout.head)
        case "head":
            return {name for name in every if "." not in name}
        case "body":
            return every - _members(layout, "head")
        case "norm":
            norms = {name for name, module in model.named_modules() if isinstance(module, _NORMS)}
            return every & {aliases[a] for a in aliases if a.rpartition(".")[0] in norms}
        case "buffers":
            return every - layout.trainable.keys()
    if not (found := matching(group)):
        raise BadInputError(
            f"the parameter group '{group}' is not {', '.join(KINDS)}, and matches none of the "
            f"model's tensors, such as {', '.join(list(layout.trainable)[:5])}"
        )
    return every & found
