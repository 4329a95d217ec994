"""SGD in which an embedding table's rows move only when they are read."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Self

import torch
from torch import Tensor, nn

from task.training.sgd import Rule, Sgd


class _LazyRows:
    """An embedding table whose rows take the steps they missed only when they are next read."""

    def __init__(self, rule: Rule, steps: int, weight: Tensor, constant: list[Tensor]) -> None:
        self._rule, self._weight = rule, weight
        velocity = [torch.zeros_like(weight)] if rule.momentum else []
        self._velocity, self._constant = velocity, constant
        self._powers = torch.from_numpy(rule.idle_powers(steps)).to(weight)
        self._step = 0
        self._step_of_row = torch.zeros(len(weight), dtype=torch.int64, device=weight.device)
        self.never_lags = not (rule.shrink or velocity or constant)

    def before_lookup(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._step:
            self.catch_up(inputs[0].unique())

    def catch_up(self, rows: Tensor | None = None) -> None:
        """Bring `rows`, or the whole table, to the current step."""
        if self.never_lags:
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


class LazySgd:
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
        self._lazy = {n: _LazyRows(rule, steps, weights[n], constants[n:][:1]) for n in tables}
        self._hooks = [
            tables[n].register_forward_pre_hook(rows.before_lookup)
            for n, rows in self._lazy.items()
            if not rows.never_lags
        ]
        self._others = Sgd(self._dense(weights), self._dense(constants), rule)

    def step(self, gradients: Sequence[Tensor]) -> None:
        for n, rows in self._lazy.items():
            rows.step(gradients[n] if gradients[n].is_sparse else gradients[n].to_sparse(1))
        self._others.step(self._dense(gradients))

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
