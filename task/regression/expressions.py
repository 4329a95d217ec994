"""A regression's terms as data: trees of a fixed list of operations on a table's columns."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from conf.schema import Settings

FUNCTIONS: Mapping[str, np.ufunc] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")
}
ARITHMETIC: Mapping[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "pmin": np.minimum,
    "pmax": np.maximum,
}
CONDITIONS: Mapping[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "!": np.logical_not,
}
_UFUNCS = {**FUNCTIONS, **ARITHMETIC, **CONDITIONS}
_OPERANDS = {"column": 0, "missing": 0, "number": 0, "in": 1, "spline": 1}
_OPERANDS |= {name: function.nin for name, function in _UFUNCS.items()}
MOST_KNOTS = 100

Columns = Callable[[str], np.ndarray]
"""Returns a column by its name. A category is its place among the run's, and NaN is missing."""


class Spline(Settings):
    """A sum of B-splines, as `scipy.interpolate.BSpline` takes it."""

    knots: Annotated[list[float], Field(max_length=MOST_KNOTS)]
    weights: list[float]
    degree: Literal[1, 2, 3]
    is_natural: bool
    """Whether it goes on in a straight line beyond the outer knots."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        is_sized = self.degree < len(self.weights) == len(self.knots) - self.degree - 1
        if not is_sized or self.knots != sorted(self.knots) or self.knots[0] == self.knots[-1]:
            raise ValueError("the spline's knots do not fit its weights")
        return self

    def at(self, values: np.ndarray) -> np.ndarray:
        from scipy.interpolate import BSpline  # slow to import

        curve = BSpline(self.knots, self.weights, self.degree)
        if not self.is_natural:
            return np.asarray(curve(values))
        inside = values.clip(self.knots[0], self.knots[-1])
        return np.asarray(curve(inside) + curve(inside, 1) * (values - inside))


class Expression(Settings):
    operation: str
    operands: list["Expression"] = []  # noqa: RUF012
    column: str = ""
    numbers: list[float] = []  # noqa: RUF012
    """The `number`, the set for `in`, or what fills a `column`'s empty cells."""
    spline: Spline | None = None

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if _OPERANDS.get(self.operation) != len(self.operands):
            raise ValueError("there is no such operation")
        if (self.operation == "spline") != bool(self.spline):
            raise ValueError("only a spline has knots")
        if self.operation == "number" and len(self.numbers) != 1:
            raise ValueError("a number has one value")
        return self

    @property
    def is_condition(self) -> bool:
        return self.operation in (*CONDITIONS, "in", "missing")

    def is_plain(self, categorical: Collection[str]) -> bool:
        """Whether it is a column, a set of categories, or an interaction of such. Any other may
        be written so as to fit one person."""
        if self.operation == "in":
            return self.operands[0].operation == "column" and self.operands[0].column in categorical
        is_product = self.operation == "*" or not self.operands
        return is_product and all(operand.is_plain(categorical) for operand in self.operands)

    def parts(self) -> Iterator["Expression"]:
        """Yield itself, and all that it is made of."""
        yield self
        for operand in self.operands:
            yield from operand.parts()

    def columns(self) -> set[str]:
        return {part.column for part in self.parts() if part.column}

    def values(self, columns: Columns, rows: int) -> np.ndarray:
        """Return it for each row, with NaN wherever any part of it is not a finite number."""
        if self.operation == "number":
            return np.full(rows, self.numbers[0])
        if self.operation == "missing":
            return np.isnan(columns(self.column)).astype(np.float64)
        if self.operation == "column":
            cells = columns(self.column)
            return np.nan_to_num(cells, nan=self.numbers[0]) if self.numbers else cells
        operands = [operand.values(columns, rows) for operand in self.operands]
        with np.errstate(all="ignore"):
            if self.spline:
                found = self.spline.at(*operands)
            elif self.operation == "in":
                found = np.isin(operands[0], self.numbers)
            else:
                found = _UFUNCS[self.operation](*operands)
        is_known = np.logical_and.reduce([np.isfinite(each) for each in (found, *operands)])
        return np.where(is_known, found, np.nan)


def column(name: str, filled: float | None = None) -> Expression:
    return Expression(operation="column", column=name, numbers=[] if filled is None else [filled])


def applied(operation: str, *operands: Expression | float) -> Expression:
    return Expression(operation=operation, operands=[*map(as_expression, operands)])


def as_expression(value: Expression | float) -> Expression:
    if isinstance(value, Expression):
        return value
    return Expression(operation="number", numbers=[float(value)])


def among(value: Expression, numbers: list[float]) -> Expression:
    return Expression(operation="in", operands=[value], numbers=[*map(float, numbers)])


def product(*factors: Expression) -> Expression:
    return functools.reduce(functools.partial(applied, "*"), factors)
