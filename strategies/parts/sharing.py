"""Send only the shared parameter groups. The algorithm still sees vectors of the whole model."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strategies.base.replies import DIRECTIONS, Lazy, Reply, Role, Sections
from strategies.base.replies import like as vector_like
from strategies.parts.chain import Part, Round
from task.files import Arrays, State
from task.models.groups import Group, Groups
from task.models.weights import Layout, Weights


def groups_of(fates: Mapping[str, str], own_buffers: bool, layout: Layout) -> Groups:
    """Return a strategy's groups, with `local.own_buffers` on top."""
    others = {name: fate for name, fate in fates.items() if name != "buffers"}
    return Groups.of(layout, others | {"buffers": "kept"} if own_buffers else fates)


@dataclass(frozen=True)
class Sharing(Part):
    shared: Group
    roles: Mapping[str, Role]
    initial: Weights

    name = "sharing"

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        fields = self._fields
        cut = {n: self.shared.take(v, fields[n]) if n in fields else v for n, v in report.items()}
        return cut, cut

    def describe(self, like: Arrays) -> Arrays:
        return like | {
            name: vector_like(self.shared.size(field), like[name].dtype.type)
            for name, field in self._fields.items()
            if name in like
        }

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        return [replace(reply, sections=self.widened(reply.sections)) for reply in replies]

    def step(self, step: np.ndarray, state: State) -> np.ndarray:
        if np.size(step) == 1:
            return step
        return self.shared.put(np.zeros_like(step), self.shared.take(step))

    def widened(self, sections: Sections) -> Sections:
        """Where nothing was sent, a change is zero and a buffer has its initial value."""
        makers = {
            name: functools.partial(self._whole, sections, name, field)
            for name, field in self._fields.items()
            if name in sections or (field != "trainable" and getattr(self.initial, field).size)
        }
        return Lazy(sections, makers)

    def _whole(self, sections: Sections, name: str, field: str) -> np.ndarray:
        rest: np.ndarray = getattr(self.initial, field)
        if field == "trainable":
            rest = np.zeros_like(rest)
        return self.shared.put(rest, sections[name], field) if name in sections else rest

    @property
    def _fields(self) -> dict[str, str]:
        """The sections that are laid out as the model is, each with its field of `Weights`."""
        fields = {"buffers": "buffers", "counters": "counters"}
        if self.shared.size() == len(self.initial.trainable):
            return fields  # so a strategy may still lay out its updates in its own way
        return {n: "trainable" for n, role in self.roles.items() if role in DIRECTIONS} | fields
