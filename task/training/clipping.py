"""The sum of rows' gradients, each cut to one norm. A gradient that is not finite counts as 0."""

import logging
import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.linalg import vector_norm

from task.data.examples import Examples
from task.models.dense import is_dense
from task.models.outputs import predictions
from task.models.pretrained.base import Pretrained
from task.models.vision import ChannelsLast
from task.objectives.base import Objective
from task.targets import is_ours
from task.training import schedule
from task.training.passes import Passes

log = logging.getLogger("undrift")

MAPPED_VALUES, MAPPED_ROWS = 2**23, 64
"""The most gradient values, and rows, that are held at once."""
UNDERFLOW = 1e-32
"""More than a sum of squares loses in float32."""
_NOT_MAPPED: set[type] = set()


class Clipping:
    """Every way gives what `_one_by_one` does, in which no row can affect another."""

    def __init__(self, passes: Passes, limit: float, scale: float = 1.0) -> None:
        self._passes, self._limit, self._scale = passes, limit, scale
        self._model, objective = passes.layout.model, passes.objective
        self._weights = passes.layout.tensors()
        self._is_mean_of_rows = is_ours(type(objective)) and (
            type(objective).loss_and_slope is not Objective.loss_and_slope
        )
        self._can_map = passes.precision == "fp32" and not (
            isinstance(self._model, Pretrained)
            or any(weight.is_complex() for weight in self._model.parameters())
        )

    def add_to(self, totals: list[Tensor], examples: Examples, rows: np.ndarray) -> None:
        """Add `scale` times the sum to a contiguous tensor for each weight that moves."""
        passes = self._passes
        if not len(rows):
            return
        has_manual_gradients = passes.has_manual_gradients and is_dense(self._model)
        if self._is_mean_of_rows and (has_manual_gradients or passes.has_features):
            inputs, labels = passes.feed(examples, rows)
            if passes.is_manual_for(inputs) and self._from_factors(totals, inputs[0], labels):
                return
        elif self._can_map and examples.offsets is None:
            size = min(MAPPED_ROWS, max(1, MAPPED_VALUES // sum(map(torch.numel, totals))))
            while len(rows) and self._mapped(totals, examples, rows[:size]):
                rows = rows[size:]
        self._one_by_one(totals, examples, rows)

    def _one_by_one(self, totals: list[Tensor], examples: Examples, rows: np.ndarray) -> None:
        for row in schedule.chunks(rows, 1):
            _, found = self._passes.batch_gradients(*self._passes.feed(examples, row))
            parts = [g.coalesce() if g.is_sparse else g for g in found]
            norm = float(nn.utils.get_total_norm([g.values() if g.is_sparse else g for g in parts]))
            if math.isfinite(norm):
                for total, part in zip(totals, parts, strict=True):
                    total.add_(part, alpha=self._factors(np.array(norm)).item())

    def _mapped(self, totals: list[Tensor], examples: Examples, rows: np.ndarray) -> bool:
        """Return False, having added nothing, for a model or rows that must go one by one."""
        objective, names, network = (
            self._passes.objective,
            [*self._passes.layout.trainable],
            self._model,
        )
        if type(network) in _NOT_MAPPED:
            return False
        is_hooked = network._forward_hooks or network._forward_pre_hooks
        if isinstance(network, ChannelsLast) and not is_hooked:
            network = nn.Sequential(*network.children())  # vmap cannot lay images out so

        def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            returned = functional_call(network, weights, row[None])
            return objective.loss(predictions(returned, objective).float(), label[None])

        [inputs], labels = self._passes.feed(examples, rows)
        weights = {names[n]: self._weights[n] for n in self._passes.unfrozen}
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():  # of slow operators
                each = vmap(grad(loss), (None, 0, 0), randomness="different")(
                    weights, inputs, labels
                )
        except RuntimeError as error:
            _NOT_MAPPED.add(type(self._model))
            log.info("torch.vmap cannot run this model, so rows go one by one: %.150s", error)
            return False
        found = [gradients.reshape(len(rows), -1) for gradients in each.values()]
        if not np.isfinite(norms := np.sqrt(_squared_norms(found).sum(0))).all():
            self._one_by_one(totals, examples, rows)
            return True
        factors = torch.from_numpy(self._factors(norms)).to(totals[0])
        for total, gradients in zip(totals, found, strict=True):
            total.view(-1).addmv_(gradients.T, factors)
        return True

    def _from_factors(self, totals: list[Tensor], inputs: Tensor, labels: Tensor) -> bool:
        """A linear layer's gradient for one row is an outer product, whose norm is a product of
        norms (Goodfellow, 2015). Return False, having added nothing, if one is not finite."""
        weights, count, unfrozen = self._weights, len(labels), self._passes.unfrozen
        entering = [inputs.flatten(1).float()]
        if len(weights) > 2:
            entering.append(nn.functional.linear(entering[0], *weights[:2]).relu_())
        outputs = nn.functional.linear(entering[-1], *weights[2 * len(entering) - 2 :])
        slopes = [self._passes.objective.loss_and_slope(outputs, labels)[1]]
        if len(weights) > 2:
            slopes.insert(0, (slopes[0] @ weights[2]).mul_(torch.sign(entering[1])))
        squares = _squared_norms(slopes + entering)
        if not np.isfinite(squares).all():
            return False
        # Tensor n is the weight of layer n // 2 if n is even, and otherwise its bias.
        norms = sum(
            squares[n // 2] * (1 if n % 2 else squares[len(slopes) + n // 2]) for n in unfrozen
        )
        factors = count * self._factors(count * np.sqrt(norms))  # the slopes are of the mean loss
        column = torch.from_numpy(factors.astype(np.float32)[:, None]).to(outputs.device)
        slopes = [slope.mul_(column).T for slope in slopes]
        for total, n in zip(totals, unfrozen, strict=True):
            if n % 2:
                total.add_(slopes[n // 2].sum(1))
            else:
                total.addmm_(slopes[n // 2], entering[n // 2])
        return True

    def _factors(self, norms: np.ndarray) -> np.ndarray:
        return self._scale * self._limit / np.maximum(norms, self._limit)


def _squared_norms(matrices: list[Tensor]) -> np.ndarray:
    """Of each row, and never too small: a tiny slope may meet a vast input."""
    norms = torch.stack([vector_norm(matrix, dim=1) for matrix in matrices]).cpu().numpy()
    return np.square(norms, dtype=np.float64) + UNDERFLOW
