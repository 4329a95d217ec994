"""The local optimiser: SGD with an algorithm's correction, lazy on embedding rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from task.training.stepping import Step


@dataclass(frozen=True)
class Correction:
    """What an algorithm adds to every local gradient: pull * (y - anchor) + offset."""

    pull: float = 0.0
    anchor: np.ndarray | None = None
    """None is the weights that training starts from."""
    offset: np.ndarray | None = None
    step: Callable[[Step], None] | None = None
    """For what those cannot say: a function that takes each step itself, in their place."""

    def __post_init__(self) -> None:
        if self.step and (self.pull or self.offset is not None):
            raise ValueError("a Correction with a step of its own has no pull or offset")

    def constant(self, start: np.ndarray) -> np.ndarray | None:
        """Return the part that does not depend on the weights."""
        if not self.pull:
            return self.offset
        anchor = start if self.anchor is None else self.anchor
        constant: np.ndarray = np.float32(-self.pull) * anchor
        if self.offset is not None:
            constant += self.offset
        return constant


@dataclass(frozen=True)
class Rule:
    """v <- momentum * v + g + shrink * y + constant;  y <- y - rate * v.

    Weight decay, a pull and an offset all reduce to `shrink` and `constant`.
    """

    rate: float
    momentum: float
    shrink: float
    in_place: bool = False
    """Whether gradients may be overwritten. Autograd's may not: they can share memory."""

    def apply(
        self,
        weights: list[Tensor],
        gradients: Sequence[Tensor],
        velocities: list[Tensor],
        constants: list[Tensor],
    ) -> None:
        direction, in_place = list(gradients), self.in_place
        for terms, factor in ((weights, self.shrink), (constants, 1.0)):
            if not (terms and factor):
                continue
            if in_place:
                torch._foreach_add_(direction, terms, alpha=factor)
            else:
                direction, in_place = list(torch._foreach_add(direction, terms, alpha=factor)), True
        if velocities:
            torch._foreach_mul_(velocities, self.momentum)
            torch._foreach_add_(velocities, direction)
            direction = velocities
        torch._foreach_add_(weights, direction, alpha=-self.rate)

    def idle_powers(self, steps: int) -> np.ndarray:
        """Return, for k = 0..steps, the map of (y, v, constant) over k steps with no gradient."""
        velocity = np.array([self.shrink, self.momentum, 1.0])
        one_step = np.array([[1, 0, 0] - self.rate * velocity, velocity, [0, 0, 1]])
        powers = [np.eye(3)]
        with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
            for _ in range(steps):
                powers.append(one_step @ powers[-1])
        return np.array(powers)

    def reach(self, steps: int) -> float:
        """Return how far `steps` steps move the weights along a constant unit gradient."""
        beta = self.momentum
        return self.rate * (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)


class _LazyRows:
    """An embedding table whose rows take the steps they missed only when they are next read."""

    def __init__(
        self, rule: Rule, steps: int, weight: Tensor, velocity: list[Tensor], constant: list[Tensor]
    ) -> None:
        self._rule, self._weight = rule, weight
        self._velocity, self._constant = velocity, constant
        self._powers = torch.from_numpy(rule.idle_powers(steps)).to(weight)
        self._step = 0
        self._step_of_row = torch.zeros(len(weight), dtype=torch.int64, device=weight.device)
        self.rests = not (rule.shrink or velocity or constant)

    def before_lookup(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._step:
            self.catch_up(inputs[0].unique())

    def catch_up(self, rows: Tensor | None = None) -> None:
        """Bring `rows`, or the whole table, to the current step."""
        if self.rests:
            return
        index = slice(None) if rows is None else rows
        maps = self._powers[self._step - self._step_of_row[index]].unsqueeze(-1)
        tables = ([self._weight], self._velocity, self._constant)
        sources = [(n, _gather(table, rows)[0]) for n, table in enumerate(tables) if table]
        results = []
        for target in range(1 + len(self._velocity)):
            result = maps[:, target, 0] * sources[0][1]
            for source, values in sources[1:]:
                result.addcmul_(maps[:, target, source], values)
            results.append(result)
        self._store(rows, results)

    def step(self, gradient: Tensor) -> None:
        rows = gradient.indices()[0]
        weights, velocities = _gather([self._weight], rows), _gather(self._velocity, rows)
        self._rule.apply(weights, [gradient.values()], velocities, _gather(self._constant, rows))
        self._step += 1
        self._store(rows, weights + velocities)

    def _store(self, rows: Tensor | None, values: list[Tensor]) -> None:
        for table, part in zip([self._weight, *self._velocity], values, strict=True):
            if rows is None:
                table.copy_(part)
            else:
                table.index_copy_(0, rows, part)
        self._step_of_row[slice(None) if rows is None else rows] = self._step


def _gather(tables: list[Tensor], rows: Tensor | None) -> list[Tensor]:
    return tables if rows is None else [table.index_select(0, rows) for table in tables]


class Sgd:
    """One round's optimiser. The weights are complete only after the `with` block."""

    def __init__(
        self,
        weights: list[Tensor],
        constants: list[Tensor],
        tables: Mapping[int, nn.Embedding],
        rule: Rule,
        steps: int,
    ) -> None:
        """`tables` are the modules of those `weights` whose rows may lag."""
        self._rule = rule
        velocities = [torch.zeros_like(weight) for weight in weights] if rule.momentum else []
        self._lazy = {
            n: _LazyRows(rule, steps, weights[n], velocities[n:][:1], constants[n:][:1])
            for n in tables
        }
        self._hooks = [
            tables[n].register_forward_pre_hook(rows.before_lookup)
            for n, rows in self._lazy.items()
            if not rows.rests
        ]
        self._weights, self._velocities, self._constants = (
            self._dense(tensors) for tensors in (weights, velocities, constants)
        )

    def step(self, gradients: Sequence[Tensor]) -> None:
        for n, rows in self._lazy.items():
            rows.step(gradients[n] if gradients[n].is_sparse else gradients[n].to_sparse(1))
        if self._weights:
            dense = [g.to_dense() if g.is_sparse else g for g in self._dense(gradients)]
            self._rule.apply(self._weights, dense, self._velocities, self._constants)

    def _dense(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for n, tensor in enumerate(tensors) if n not in self._lazy]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        for hook in self._hooks:
            hook.remove()
        for rows in self._lazy.values():
            rows.catch_up()


def sparse_tables(model: nn.Module, parameters: Sequence[Tensor]) -> dict[int, nn.Embedding]:
    """`nn.Embedding(sparse=True)` is a model's promise that it reads that table only by lookup."""
    tables = {id(m.weight): m for m in model.modules() if isinstance(m, nn.Embedding) and m.sparse}
    return {n: tables[id(weight)] for n, weight in enumerate(parameters) if id(weight) in tables}
