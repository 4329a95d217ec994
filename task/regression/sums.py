"""The sums over rows from which Newton's method steps, and a site's own intercepts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from task.files import Arrays

VAST = 1e30
"""The loss of a step that overshot. Masking can still carry it."""
FLAT = 1e-13
"""A row's mean curvature, below which an intercept has run off to infinity."""
STEPS, HALVINGS, STRAIGHT = 200, 60, 1e-3
SETTLED, ROUNDED = 1e-20, 1e-12
"""Of the gain that a step promises, as a share of the loss. Rounding may hide the second."""


@dataclass(frozen=True)
class Sums:
    """Matrices run over outcomes, and within each over terms."""

    loss: float
    gradient: np.ndarray
    """A row for each outcome."""
    hessian: np.ndarray
    squares: np.ndarray
    """Of each row's slope in each output, which under a squared error is its residual."""
    spread: np.ndarray | None = None
    """The sum of the outer products of each patient's gradient."""

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.loss + other.loss,
            self.gradient + other.gradient,
            self.hessian + other.hessian,
            self.squares + other.squares,
            None if self.spread is None else self.spread + other.spread,
        )

    def in_basis(self, basis: np.ndarray) -> Self:
        """Return them for new terms, each of which is a column of weights on the present ones."""
        shape, size = self.gradient.shape, len(self.gradient) * basis.shape[1]

        def moved(matrix: np.ndarray) -> np.ndarray:
            right = (matrix.reshape(*shape, *shape) @ basis).reshape(*shape, size)
            return (basis.T @ right).reshape(size, size)

        return replace(
            self,
            gradient=self.gradient @ basis,
            hessian=moved(self.hessian),
            spread=None if self.spread is None else moved(self.spread),
        )

    def with_own_intercepts(self, column: int, inverse: np.ndarray) -> Self:
        """Return the sums of the loss in which the intercepts always follow the other terms.

        They are at their optimum, and `inverse` is that of their curvature. The result is the
        profile likelihood's, whose Newton step and covariance are those of the whole model.
        """
        places = np.arange(self.gradient.size).reshape(self.gradient.shape)[:, column]
        projection = np.eye(self.gradient.size)
        projection[places] -= inverse @ self.hessian[places]
        return replace(
            self,
            hessian=self.hessian - self.hessian[:, places] @ inverse @ self.hessian[places],
            spread=None if self.spread is None else projection.T @ self.spread @ projection,
        )

    def packed(self) -> Arrays:
        lower = np.tril_indices(self.gradient.size)
        arrays = {"loss": np.array([self.loss]), "gradient": self.gradient, "squares": self.squares}
        arrays["hessian"] = self.hessian[lower]
        if self.spread is not None:
            arrays["spread"] = self.spread[lower]
        if all((np.abs(array) < VAST).all() for array in arrays.values()):
            return arrays
        return {name: np.full_like(a, VAST if name == "loss" else 0) for name, a in arrays.items()}

    @staticmethod
    def shapes(outcomes: int, terms: int, has_spread: bool) -> dict[str, int | tuple[int, ...]]:
        size, matrices = outcomes * terms, ["hessian", "spread"] if has_spread else ["hessian"]
        triangles = dict.fromkeys(matrices, size * (size + 1) // 2)
        return {"loss": 1, "gradient": (outcomes, terms), "squares": outcomes, **triangles}

    @classmethod
    def unpacked(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        def whole(triangle: np.ndarray) -> np.ndarray:
            lower = np.zeros(2 * [arrays["gradient"].size])
            lower[np.tril_indices(len(lower))] = triangle
            return lower + np.tril(lower, -1).T

        spread = whole(arrays["spread"]) if "spread" in arrays else None
        loss, hessian = float(arrays["loss"][0]), whole(arrays["hessian"])
        return cls(loss, arrays["gradient"], hessian, arrays["squares"], spread)


@dataclass(frozen=True)
class Intercepts:
    values: np.ndarray
    inverse: np.ndarray
    """Of their curvature, and 0 along any direction in which they have run off to infinity."""
    rank: int
    """How many directions are left."""

    @property
    def are_finite(self) -> bool:
        return self.rank == len(self.values)


def fit_intercepts(
    derivatives: Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]],
    start: np.ndarray,
    rows: int,
    reach: float = np.inf,
) -> Intercepts:
    """Minimise a convex loss, given with its gradient and Hessian, in one number for each output.

    Where a site lacks a class, they go on until its rows no longer count towards that class.
    No step is longer than `reach`.
    """
    values, (loss, gradient, hessian) = start, derivatives(start)
    if not np.isfinite([loss, *hessian.ravel()]).all():
        return Intercepts(start, np.zeros_like(hessian), 0)
    decrement = np.inf
    for _ in range(STEPS):
        curvatures, directions = np.linalg.eigh(hessian)
        is_curved = curvatures > FLAT * rows
        inverse = directions[:, is_curved] / curvatures[is_curved] @ directions[:, is_curved].T
        step, slopes = -inverse @ gradient, gradient @ directions
        # Where every row is predicted for sure, and some wrongly, the loss is a straight line.
        is_straight = ~is_curved & (np.abs(slopes) > STRAIGHT)
        step -= directions[:, is_straight] @ slopes[is_straight] / (FLAT * rows)
        step /= max(1, np.abs(step).max() / reach)
        last, decrement = decrement, -step @ gradient / max(1, abs(loss))
        if decrement < SETTLED or last / 2 < decrement < ROUNDED:
            values = values + step
            break
        for halvings in range(HALVINGS):
            found = derivatives(tried := values + step / 2**halvings)
            if found[0] <= loss or (decrement < ROUNDED and np.isfinite(found[0])):
                values, (loss, gradient, hessian) = tried, found
                break
        else:
            break
    return Intercepts(values, inverse, int(is_curved.sum()))
