"""Newton's method on a linear model, which gives the pooled fit (GLORE; Wu et al., 2012).

client:  sends its summed loss, and that sum's gradient g and Hessian H in the coefficients b
server:  b <- b - (H + penalty)^-1 (g + penalty * b), from b = 0, halved while the loss rises

The derivatives are those of the Objective's own loss. They travel as queries, in float64.

Where a patient has several rows, clients also send S, the sum of the outer products of each one's
gradient, for the cluster-robust covariance H^-1 S H^-1 (Liang and Zeger, 1986).

With site_effect=intercept, a client first fits its own intercept at b, and sends the derivatives of
the loss that is left. The model learns from the training rows, and the table from every row.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from conf import schema
from conf.errors import BadInputError
from strategies.base.client import Client, Instructions
from strategies.base.plan import Plan
from strategies.base.replies import Reply
from strategies.base.strategy import Strategy
from strategies.families.terms import Terms
from strategies.queries.base import Ask
from strategies.queries.derivatives import Derivatives, with_own_intercepts
from task.cells import Table
from task.files import State
from task.models.head import LinearHead
from task.models.weights import Weights
from task.regression.solver import MOST_COEFFICIENTS, Solver
from task.regression.sums import Sums

log = logging.getLogger("undrift")

CONVERGED = 1e-10
"""Of the Newton decrement, which is the squared distance to the optimum in standard errors."""


class NewtonClient(Client):
    def starting_weights(self, instructions: Instructions) -> Weights:
        weights, context = super().starting_weights(instructions), self.context
        if context.config.site_effect != "intercept":
            return weights
        return with_own_intercepts(
            context.trainer, weights, self.batches(weights), self.settings.penalty
        )

    def needs_adapting(self, instructions: Instructions) -> bool:
        """A new site has its own intercept already, and the slopes are exact."""
        if self.context.config.site_effect == "intercept":
            return self.context.config.personal.finetune
        return super().needs_adapting(instructions)


class Newton(Strategy):
    client = NewtonClient
    trains_clients, needs_everyone, fits_site_intercepts = False, True, True
    refuses: ClassVar[Mapping[str, str]] = {"refit": "it solves for the whole model itself"}

    class Settings(schema.Settings):
        penalty: schema.NonNegative
        """The summed loss gains `penalty / 2` times the squared coefficients, but for the
        intercept, as with scikit-learn's `1 / C`. With 0 the fit is maximum likelihood. It also
        draws the sites' own intercepts towards the common one."""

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
        self._site_penalty = settings.penalty if plan.config.site_effect == "intercept" else None
        self._of_every_row: State = {}
        if self._site_penalty is not None and not head.has_bias:
            raise BadInputError("site_effect=intercept needs a model with an intercept")
        if (count := len(self._terms.outcomes) * (head.width + 1)) > MOST_COEFFICIENTS:
            raise BadInputError(
                f"strategy=newton can fit {MOST_COEFFICIENTS:,} coefficients, and this model has "
                f"{count:,}; use refit=ridge, or another strategy"
            )

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        raise NotImplementedError("its clients never train")

    def before_rounds(self, ask: Ask) -> None:
        zeros = np.zeros((len(self._terms.outcomes), len(self._terms.names)))
        solver = self._solver(ask, self.state)
        solver.move(zeros, self._first_sums(solver, zeros))
        self._write_weights()

    def between_rounds(self, ask: Ask) -> None:
        self.notes["train_loss"] = self._solver(ask, self.state).step().loss / self._rows
        self.notes["decrement"] = self.state["decrement"]
        self._write_weights()

    def after_rounds(self, ask: Ask) -> None:
        state, config = self.state, self.plan.config
        if not (config.write_tables and config.holdout and self.reason_to_stop()):
            return
        solver = self._solver(ask, {}, is_of_every_row=True)
        start = np.where(state["is_separated"].any(), 0, state["coefficients"])
        try:
            sums = self._first_sums(solver, start)
            if "units" in solver.state:
                sums = solver.sums_at(start)
            solver.solve(start, sums, max(1, self._noise))
        except BadInputError as error:  # the model is sound all the same
            log.warning("The table is of the training rows alone, since %s", error)
        else:
            self._of_every_row = solver.state

    def reason_to_stop(self) -> str | None:
        if self.round and self.state["is_separated"].any():
            return "converged, but for terms that separate the rows"
        is_close = self.round and self.state["decrement"] < CONVERGED * max(1, self._noise)
        return "converged" if is_close else None

    def result_tables(self) -> Mapping[str, Table]:
        if not (has_ended := bool(self.reason_to_stop())):
            log.warning("Newton has not converged, so there is no fit yet; resume with more rounds")
        elif self._of_every_row:
            log.info(
                "The table is of all %s rows. The model and its scores keep to the %s for training",
                *(f"{rows:,}" for rows in (self._of_every_row["rows"], self._rows)),
            )
        remarks = {
            "penalised": bool(self._penalty),
            "training rows only": has_ended and self.plan.config.holdout and not self._of_every_row,
        }
        fit = self._of_every_row or self.state
        return {"coefficients": self._terms.table(fit, remarks, has_ended)}

    @property
    def _noise(self) -> float:
        """The mean squared slope, which is large for numbers that are not standardised."""
        return float(self.state["squares"].max()) / self._rows

    def _solver(self, ask: Ask, state: State, is_of_every_row: bool = False) -> Solver:
        terms = self._terms

        def sums_at(coefficients: np.ndarray) -> Sums:
            query = Derivatives(
                terms=terms.features,
                coefficients=coefficients @ terms.to_model.T,
                is_clustered="units" in state,
                is_of_every_row=is_of_every_row,
                site_penalty=self._site_penalty,
            )
            found = ask.sum(query)
            state["rows"], units = map(round, found["counts"])
            if units < state["rows"]:
                state["units"] = units
            if self._site_penalty == 0:
                state["mean_intercept"] = found["intercepts"][:-1] / max(1, found["intercepts"][-1])
            return Sums.unpacked(found).in_basis(terms.to_model)

        penalty = self._penalty * terms.stiffness if self._penalty else None
        return Solver(sums_at, terms.to_units, penalty, state)

    def _first_sums(self, solver: Solver, start: np.ndarray) -> Sums:
        """Also decide which terms are fitted."""
        sums, count = solver.sums_at(start), start.shape[1]
        products = sums.hessian[:count, :count]
        solver.state["is_fitted"] = self._terms.independent(products, bool(self._penalty))
        return sums

    def _write_weights(self) -> None:
        """Where the sites' intercepts are free, the global model gets their mean."""
        rows = self._terms.to_model @ self.state["coefficients"].T
        rows[-1] += self.state.get("mean_intercept", 0)
        rows = np.pad(rows, [(0, 0), (self.plan.objective.outputs - rows.shape[1], 0)])
        self.weights = self._head.written(self.weights, rows)
