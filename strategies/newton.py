"""Newton's method on a linear model, which gives the pooled fit (GLORE; Wu et al., 2012).

client:  sends its summed loss, and that sum's gradient g and Hessian H in the coefficients b
server:  b <- b - (H + penalty)^-1 (g + penalty * b), from b = 0, halved while the loss rises

The derivatives are those of the Objective's own loss. They travel as queries, in float64.

Where a patient has several rows, clients also send S, the sum of the outer products of each one's
gradient, for the cluster-robust covariance H^-1 S H^-1 (Liang and Zeger, 1986).
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from conf import schema
from conf.errors import BadInputError, RunFailedError
from conf.validation import listed
from strategies.base.plan import Plan
from strategies.base.replies import Reply
from strategies.base.strategy import Strategy
from strategies.families.terms import Terms
from strategies.queries.base import Ask
from strategies.queries.derivatives import Derivatives
from task.cells import Table
from task.files import Arrays
from task.models.head import LinearHead

log = logging.getLogger("undrift")

MOST_COEFFICIENTS = 4096
CONVERGED, NEARLY = 1e-10, 1e-3
"""Of the Newton decrement, which is the squared distance to the optimum in standard errors."""
HALVINGS, ROUNDING = 30, 1e-12


class Newton(Strategy):
    trains_clients, needs_everyone = False, True
    refuses: ClassVar[Mapping[str, str]] = {"refit": "it solves for the whole model itself"}

    class Settings(schema.Settings):
        penalty: schema.NonNegative
        """The summed loss gains `penalty / 2` times the squared coefficients, but for the
        intercept, as with scikit-learn's `1 / C`. With 0 the fit is maximum likelihood."""

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        if not isinstance(config.model, schema.Linear):
            raise BadInputError(
                f"strategy=newton needs model=linear, not model={config.model.name}; to solve for "
                "a network's head, use refit=ridge"
            )

    def __init__(self, plan: Plan, settings: Settings) -> None:
        super().__init__(plan, settings)
        self._head = head = LinearHead.of(plan.trainer.layout, "strategy=newton")
        self._rows = sum(plan.rows.values())
        self._penalty = settings.penalty + self._rows * plan.trainer.local.weight_decay
        self._terms = Terms(plan, head.width, head.has_bias)
        if (count := len(self._terms.outcomes) * (head.width + 1)) > MOST_COEFFICIENTS:
            raise BadInputError(
                f"strategy=newton can fit {MOST_COEFFICIENTS:,} coefficients, and this model has "
                f"{count:,}; use refit=ridge, or another strategy"
            )

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        raise NotImplementedError("its clients never train")

    def before_rounds(self, ask: Ask) -> None:
        zeros = torch.zeros(len(self._terms.outcomes), len(self._terms.names), dtype=torch.float64)
        sums = self._sums(ask, zeros)
        if (units := round(sums["units"][0])) < self._rows:
            self.state["units"] = units
        products = self._matrix(sums, "hessian")[0, :, 0]
        self.state["is_fitted"] = self._terms.independent(products, bool(self._penalty))
        self._accept(zeros, sums)

    def between_rounds(self, ask: Ask) -> None:
        start, step = (torch.tensor(self.state[name]) for name in ("coefficients", "step"))
        for halvings in range(HALVINGS):
            sums = self._sums(ask, tried := start + step / 2**halvings)
            if self._cost(tried, sums) <= self.state["cost"] + ROUNDING * abs(self.state["cost"]):
                self._accept(tried, sums)
                self.notes["train_loss"] = sums["loss"][0] / self._rows
                self.notes["decrement"] = self.state["decrement"]
                return
        raise RunFailedError("no Newton step lowers the loss, which may not be smooth and convex")

    def reason_to_stop(self) -> str | None:
        if self.round and self.state["is_separated"].any():
            return "converged, but for terms that separate the rows"
        is_close = self.round and self.state["decrement"] < CONVERGED * max(1, self._noise)
        return "converged" if is_close else None

    def result_tables(self) -> Mapping[str, Table]:
        state, terms = self.state, self._terms
        if not self.reason_to_stop():
            log.warning("Newton has not converged, so there is no fit yet; resume with more rounds")
        if aliased := terms.aliased(state["is_fitted"]):
            log.warning(
                "Left out, as constant or collinear with earlier terms: %s", listed(aliased)
            )
        if separated := [terms.names[n] for n in np.flatnonzero(state["is_separated"].any(0))]:
            log.warning(
                "These terms predict some rows perfectly, so they have no finite estimate: %s. "
                "strategy.penalty=1 gives one",
                listed(separated),
            )
        return {"coefficients": terms.table(state, self._penalty, bool(self.reason_to_stop()))}

    @property
    def _noise(self) -> float:
        """The mean squared slope, which is large for numbers that are not standardised."""
        return float(self.state["squares"].max()) / self._rows

    def _sums(self, ask: Ask, coefficients: Tensor) -> Arrays:
        query = Derivatives(
            terms=self._terms.features,
            coefficients=(coefficients @ self._terms.to_model.T).numpy(),
            is_clustered="units" in self.state,
        )
        return ask.sum(query)

    def _matrix(self, sums: Arrays, name: str) -> Tensor:
        """Return it by outcome and term, twice over."""
        shape, basis = sums["gradient"].shape, self._terms.to_model
        lower = torch.zeros(2 * [sums["gradient"].size], dtype=torch.float64)
        lower[*torch.tril_indices(*lower.shape)] = torch.from_numpy(sums[name])
        whole = (lower + lower.tril(-1).T).view(*shape, *shape)
        return torch.einsum("ia,cidj,jb->cadb", basis, whole, basis)

    def _cost(self, coefficients: Tensor, sums: Arrays) -> float:
        flat = coefficients.ravel()
        return float(sums["loss"][0] + self._penalty / 2 * flat @ self._terms.stiffness @ flat)

    def _accept(self, coefficients: Tensor, sums: Arrays) -> None:
        """Move there, and prepare the next step."""
        terms, state, size = self._terms, self.state, coefficients.numel()
        stiffness = self._penalty * terms.stiffness
        gradient = (torch.from_numpy(sums["gradient"]) @ terms.to_model).ravel()
        gradient += stiffness @ coefficients.ravel()
        is_fitted = torch.tensor(state["is_fitted"]).repeat(len(coefficients))
        covariance = _inverse(
            self._matrix(sums, "hessian").reshape(size, size) + stiffness, is_fitted
        )
        step, variances = -covariance @ gradient, terms.variances(covariance)
        decrement = -float(step @ gradient)
        # Along a separating direction, every step multiplies the variance by e and gains nothing.
        is_growing = variances > 2 * state.get("variances", np.inf)
        state |= {
            "coefficients": coefficients.numpy(),
            "step": step.view_as(coefficients).numpy(),
            "cost": self._cost(coefficients, sums),
            "decrement": decrement,
            "variances": variances,
            "squares": sums["squares"],
            "is_separated": is_growing & (decrement < NEARLY) & (not self._penalty),
        }
        if "spread" in sums:
            spread = self._matrix(sums, "spread").reshape(size, size)
            state["cluster_variances"] = terms.variances(covariance @ spread @ covariance)
        rows = (terms.to_model @ coefficients.T).numpy()
        rows = np.pad(rows, [(0, 0), (self.plan.objective.outputs - len(coefficients), 0)])
        self.weights = self._head.written(self.weights, rows)


def _inverse(matrix: Tensor, is_used: Tensor) -> Tensor:
    """Return the inverse of the rows and columns that are used, among zeros."""
    places, inverse = (is_used.nonzero(), is_used.nonzero().T), torch.zeros_like(matrix)
    used = matrix[places]
    factor, failure = torch.linalg.cholesky_ex(used + ROUNDING / 100 * used.diag().abs().diag())
    if failure or not len(used):
        raise RunFailedError("the loss does not curve upwards, so Newton's method cannot fit it")
    inverse[places] = torch.cholesky_inverse(factor)
    return inverse
