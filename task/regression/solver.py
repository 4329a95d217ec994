"""Newton's method on sums, with halved steps, which finds collinear and separating terms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conf.errors import RunFailedError
from task.files import State
from task.regression.sums import Sums

MOST_COEFFICIENTS = 4096
COLLINEAR = 1e-11
"""The share of a term's squares that earlier terms leave unexplained, when float32 rounds them."""
NEARLY = 1e-3
"""Of the Newton decrement, which is the squared distance to the optimum in standard errors."""
HALVINGS, ROUNDING, MOST_STEPS = 30, 1e-12, 100
EXACT, EXACT_IF_SEPARATED = 1e-14, 1e-7


@dataclass(frozen=True)
class Solver:
    """Coefficients have a row for each outcome, and a column for each term."""

    sums_at: Callable[[np.ndarray], Sums]
    to_units: np.ndarray
    """From an outcome's coefficients to those in the data's units."""
    penalty: np.ndarray | None
    """The loss gains half of this quadratic form."""
    state: State
    """All that it knows. `is_fitted`, a flag for each term, must be there before `move`."""

    def move(self, coefficients: np.ndarray, sums: Sums) -> None:
        """Go there, and prepare the next step."""
        gradient = sums.gradient.ravel()
        if self.penalty is not None:
            gradient = gradient + self.penalty @ coefficients.ravel()
        covariance = self.covariance(sums)
        step, variances = -covariance @ gradient, self.variances(covariance)
        decrement = -float(step @ gradient)
        # Along a separating direction, every step multiplies the variance by e and gains nothing.
        is_growing = variances > 2 * self.state.get("variances", np.inf)
        self.state.update(
            coefficients=coefficients,
            step=step.reshape(coefficients.shape),
            cost=self._cost(coefficients, sums),
            decrement=decrement,
            variances=variances,
            squares=sums.squares,
            is_separated=is_growing & (decrement < NEARLY) & (self.penalty is None),
        )
        if sums.spread is not None:
            self.state["cluster_variances"] = self.variances(covariance @ sums.spread @ covariance)

    def step(self) -> Sums:
        """Take a step, halved while the loss rises, and return the sums where it ends."""
        state = self.state
        for halvings in range(HALVINGS):
            sums = self.sums_at(tried := state["coefficients"] + state["step"] / 2**halvings)
            if self._cost(tried, sums) <= state["cost"] + ROUNDING * abs(state["cost"]):
                self.move(tried, sums)
                return sums
        raise RunFailedError("no Newton step lowers the loss, which may not be smooth and convex")

    def solve(self, start: np.ndarray, sums: Sums, noise: float = 1.0) -> Sums:
        """Go from `start`, which has these sums, to the optimum of all terms that have one.

        `noise` is the mean squared slope, where that may be far above 1.
        """
        self.move(start, sums)
        for _ in range(MOST_STEPS):
            if self.state["decrement"] < self._tolerance * noise:
                return sums
            sums = self.step()
        raise RunFailedError(f"Newton's method has not converged in {MOST_STEPS} steps")

    @property
    def _tolerance(self) -> float:
        return EXACT_IF_SEPARATED if self.state["is_separated"].any() else EXACT

    def covariance(self, sums: Sums) -> np.ndarray:
        """Return the inverse of the Hessian of the fitted terms, among zeros."""
        matrix = sums.hessian if self.penalty is None else sums.hessian + self.penalty
        is_used = np.tile(self.state["is_fitted"], len(sums.gradient))
        places, inverse = np.ix_(is_used, is_used), np.zeros_like(matrix)
        used = matrix[places] + np.diag(ROUNDING / 100 * np.abs(matrix.diagonal()[is_used]))
        try:
            root = np.linalg.inv(np.linalg.cholesky(used))
        except np.linalg.LinAlgError:
            raise RunFailedError(
                "the loss does not curve upwards, so Newton's method cannot fit it"
            ) from None
        inverse[places] = root.T @ root
        return inverse

    def variances(self, covariance: np.ndarray) -> np.ndarray:
        """Return those of the coefficients in the data's units."""
        units = self.to_units
        count = len(covariance) // units.shape[1]
        blocks = covariance.reshape(count, units.shape[1], count, units.shape[1])
        return np.array([(units @ blocks[n, :, n] * units).sum(1) for n in range(count)])

    def _cost(self, coefficients: np.ndarray, sums: Sums) -> float:
        flat = coefficients.ravel()
        return sums.loss if self.penalty is None else sums.loss + flat @ self.penalty @ flat / 2


def independent(products: np.ndarray, sizes: np.ndarray, is_penalised: bool = False) -> np.ndarray:
    """Return which terms the earlier ones do not make up, given the sums of their products.

    What is left of a term's squares is compared with its entry in `sizes`.
    """
    factor, is_kept = np.zeros_like(products), np.zeros(len(products), bool)
    for n, size in enumerate(sizes):
        left = products[:, n] - factor[:, :n] @ factor[n, :n]
        if left[n] > COLLINEAR * size:
            factor[:, n], is_kept[n] = left / np.sqrt(left[n]), True
        elif is_penalised:
            is_kept[n] = products[n, n] > COLLINEAR * size
    return is_kept


def across_outcomes(count: int, has_reference: bool) -> np.ndarray:
    """A ridge penalty's matrix. Of three or more classes, none is special for being the first."""
    return np.eye(count) - (1 / (count + 1) if has_reference and count > 1 else 0)
