"""The bases of R's `bs`, `ns` and `poly`, as expressions."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from task.regression.expressions import Expression, Spline, applied, as_expression


def spline_basis(
    value: Expression,
    inner: Sequence[float],
    outer: Sequence[float],
    degree: Literal[1, 2, 3],
    is_natural: bool,
) -> list[Expression]:
    """The first B-spline is left out, since an intercept stands for it."""
    from scipy.interpolate import BSpline  # slow to import

    knots = [outer[0]] * (degree + 1) + [*inner] + [outer[1]] * (degree + 1)
    weights = np.eye(len(knots) - degree - 1)[:, 1:]
    if is_natural:  # the sums that do not curve at either end
        curvatures = BSpline(knots, weights, degree)(outer, 2)
        weights = weights @ np.linalg.qr(curvatures.T, mode="complete").Q[:, 2:]
    splines = [
        Spline(knots=knots, weights=own, degree=degree, is_natural=is_natural)
        for own in weights.T.tolist()
    ]
    return [Expression(operation="spline", operands=[value], spline=each) for each in splines]


def polynomial_basis(value: Expression, sums: np.ndarray) -> list[Expression]:
    """Return orthonormal polynomials, given the sums of the powers from 0 to twice their degree."""
    places = np.arange(len(sums) // 2 + 1)
    weights = np.linalg.inv(np.linalg.cholesky(sums[places[:, None] + places]))

    def horner(total: Expression, weight: float) -> Expression:
        return applied("+", applied("*", total, value), weight)

    return [
        functools.reduce(horner, own[:degree][::-1].tolist(), as_expression(own[degree]))
        for degree, own in enumerate(weights)
        if degree
    ]
