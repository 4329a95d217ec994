"""Turn a formula's columns and calls into expressions that a site can compute."""

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conf.errors import BadInputError
from conf.validation import listed, suggestion
from task.data.signature import Column, key, sort_classes
from task.data.spellings import Spellings
from task.regression.expressions import (
    FUNCTIONS,
    Expression,
    among,
    applied,
    as_expression,
    column,
)
from undrift.studies.regress.formula import Factor, Formula, FormulaError, Word, placeholders
from undrift.studies.regress.screening import Screening
from undrift.studies.regress.splines import polynomial_basis, spline_basis

MOST_DEGREE, MOST_FREEDOM, OUTER_SHARE = 6, 30, 0.01
FACTORS = ("factor", "as.factor", "C", "relevel")
FOLDED = (
    "A category that too few people share at every site counts as 'other', unless task.schema "
    "lists it"
)
_PARAMETERS = {
    **dict.fromkeys([*FUNCTIONS, "I", "scale", "is.na", "as.factor", "offset"], "x"),
    **dict.fromkeys(["pmin", "pmax"], "x y"),
    "log": "x base?",
    "factor": "x levels?",
    "relevel": "x ref",
    "C": "x contr? ref? levels?",
    "Treatment": "reference",
    "poly": "x degree raw?",
    "ns": "x df? knots? Boundary.knots?",
    "bs": "x df? knots? degree? Boundary.knots?",
    "Surv": "time event",
}
_KNOWN = [*_PARAMETERS, "strata", "c"]
_SIGNS: Mapping[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}


@dataclass(frozen=True)
class Categories:
    column: Column
    order: list[int]
    """Their places in the column, with the reference first."""
    is_reference_chosen: bool = False

    def name(self, place: int) -> str:
        return self.column.shown[place]

    def label(self, place: int) -> str:
        return f"{self.column.title}={self.name(place)}"

    def indicator(self, *places: int) -> Expression:
        """With `task.indicators`, an empty cell is in none."""
        return among(column(self.column.name, -1.0), [*places])

    def find(self, name: str) -> int | None:
        return Spellings(self.column.categories or []).find(name)


@dataclass(frozen=True)
class Basis:
    """One or more columns of numbers."""

    values: list[Expression]
    note: str = ""


def function_of(formula: Formula, tree: ast.AST) -> str:
    is_call = isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)
    return formula.words[tree.func.id].text if is_call else ""  # type: ignore[attr-defined]


def factor_columns(formula: Formula) -> list[str]:
    """Return the columns that it takes as categories, though they may hold numbers."""
    factors = [formula.outcome, *(factor for term in formula.terms for factor in term)]
    calls = [
        node for factor in factors for node in ast.walk(factor.tree) if isinstance(node, ast.Call)
    ]
    firsts = [call.args[0] for call in calls if function_of(formula, call) in FACTORS and call.args]
    return [formula.words[first.id].text for first in firsts if isinstance(first, ast.Name)]


def required_columns(formula: Formula) -> list[str]:
    """Return the columns whose empty cells leave a row out. `is.na` asks for just those cells."""

    def walk(tree: ast.AST) -> list[str]:
        if isinstance(tree, ast.Name):
            return [word.text] if (word := formula.words[tree.id]).kind == "column" else []
        parts = () if function_of(formula, tree) == "is.na" else ast.iter_child_nodes(tree)
        return [name for part in parts for name in walk(part)]

    factors = [formula.outcome, *(factor for term in formula.terms for factor in term)]
    return [*dict.fromkeys(name for factor in factors for name in walk(factor.tree))]


@dataclass(frozen=True)
class Variables:
    """Reads one factor of a formula."""

    formula: Formula
    factor: Factor
    columns: Mapping[str, Column]
    screening: Screening
    fills: Mapping[str, float] = field(default_factory=dict)
    """What stands for an empty cell, in the columns of `task.indicators`."""

    def error(self, tree: ast.AST, problem: str) -> FormulaError:
        """Point at the first word of `tree` if it stands within this factor, or else at that."""
        start, end = self.factor.span
        spans = [self.formula.words[name].span for name in placeholders(tree)][:1]
        is_within = spans and start <= spans[0][0] < end
        return self.formula.error(spans[0] if is_within else self.factor.span, problem)

    def value(self, tree: ast.expr) -> Categories | Basis:
        name = function_of(self.formula, tree)
        if name in ("ns", "bs"):
            return self._spline(tree, is_natural=name == "ns")
        if name == "poly":
            return self._polynomial(tree)
        return self.categories(tree) or Basis([self.number(tree)])

    def arguments(self, tree: ast.expr) -> dict[str, ast.expr]:
        assert isinstance(tree, ast.Call)
        name = function_of(self.formula, tree)
        parameters = _PARAMETERS[name].replace("?", "").split()
        needed = [each for each in _PARAMETERS[name].split() if not each.endswith("?")]
        given = dict(zip(parameters, tree.args, strict=False))
        given |= {
            self.formula.words[str(each.arg)].text: each.value for each in tree.keywords if each.arg
        }
        is_whole = len(given) == len(tree.args) + len(tree.keywords)
        if not (is_whole and {*needed} <= given.keys() <= {*parameters}):
            raise self.error(tree, f"the arguments of {name}() are {', '.join(parameters)}")
        return given

    def categories(self, tree: ast.expr) -> Categories | None:
        if (word := self._word(tree)) and word.kind == "column":
            found = self.columns[key(word.text)]
            if (names := found.categories) is None:
                return None
            named = sort_classes({*names} - {names[n] for n in [found.other] if n is not None})
            return Categories(found, [*map(names.index, [*named, *({*names} - {*named})])])
        if function_of(self.formula, tree) not in FACTORS:
            return None
        given = self.arguments(tree)
        if not (levels := self.categories(given["x"])):
            raise self.error(
                tree, "only a column can be made categories; a condition is a term as it is"
            )
        if "contr" in given:
            if function_of(self.formula, given["contr"]) != "Treatment":
                raise self.error(
                    given["contr"], "to choose the reference, write relevel(x, ref='b')"
                )
            given["ref"] = self.arguments(given["contr"])["reference"]
        first = self._places(levels, given["levels"]) if "levels" in given else []
        if first and {*first} != {*levels.order}:
            every = listed([*map(levels.name, levels.order)])
            raise self.error(tree, f"levels must list every category: {every}")
        first = [*self._places(levels, given["ref"])[:1], *first] if "ref" in given else first
        order = [*dict.fromkeys([*first, *levels.order])]
        return replace(
            levels, order=order, is_reference_chosen=levels.is_reference_chosen or bool(first)
        )

    def present(self, *factors: Categories) -> list[Categories]:
        """Drop the categories that no complete row has, which could be no reference."""
        flags = [each.indicator(place) for each in factors for place in each.order]
        kinds, found = iter(self.screening.kinds(flags) if flags else ()), []
        for each in factors:
            order = [place for place in each.order if next(kinds).nonzero]
            if order[:1] != each.order[:1] and (each.is_reference_chosen or not order):
                raise BadInputError(f"no complete row has {each.label(each.order[0])}")
            found.append(replace(each, order=order))
        return found

    def number(self, tree: ast.expr) -> Expression:
        match tree:
            case ast.Constant() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant()):
                return as_expression(self._constants(tree)[0])
            case ast.UnaryOp(ast.Not(), operand):
                return applied("!", self.number(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return applied("-", 0, self.number(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
                return applied(_SIGNS[type(sign)], self.number(left), self.number(right))
            case ast.BoolOp(sign, operands):
                join = functools.partial(applied, "&" if isinstance(sign, ast.And) else "|")
                return functools.reduce(join, map(self.number, operands))
            case ast.Compare(left, [sign], [right]):
                return self._comparison(left, sign, right)
            case ast.Call() if function_of(self.formula, tree):
                return self._call(tree)
        if not (word := self._word(tree)) or word.kind != "column":
            raise self.error(tree, f"{self.factor.label} has a part that is no number")
        if self.categories(tree):
            raise self.error(tree, f"'{word.text}' holds categories, and here it must be a number")
        return column(key(word.text), self.fills.get(key(word.text)))

    def _call(self, tree: ast.Call) -> Expression:
        name = function_of(self.formula, tree)
        if name not in _KNOWN:
            known = f"there are {', '.join(sorted(_KNOWN, key=str.lower))}"
            raise self.error(
                tree, f"there is no function {name}(){suggestion(name, _KNOWN)}; {known}"
            )
        if name not in (*FUNCTIONS, "I", "scale", "is.na", "pmin", "pmax"):
            raise self.error(tree, f"{name}() cannot stand here")
        given = self.arguments(tree)
        if name == "is.na":
            if not (word := self._word(given["x"])) or word.kind != "column":
                raise self.error(tree, "is.na() takes a column")
            return Expression(operation="missing", column=key(word.text))
        value, *others = (self.number(given[each]) for each in ("x", "y", "base") if each in given)
        if name == "scale":
            return self.screening.standardised(self.factor.label, value)
        if name == "log" and others:
            return applied("/", applied("log", value), applied("log", *others))
        return value if name == "I" else applied(name, value, *others)

    def _comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Expression:
        if isinstance(sign, ast.NotEq):
            return applied("!", self._comparison(left, ast.Eq(), right))
        if isinstance(sign, ast.Eq | ast.In) and (levels := self.categories(left)):
            return levels.indicator(*self._places(levels, right))
        if isinstance(sign, ast.In):
            return among(self.number(left), self._constants(right))
        if isinstance(sign, ast.Gt | ast.GtE):
            left, right = right, left
        name = (
            "==" if isinstance(sign, ast.Eq) else "<" if isinstance(sign, ast.Lt | ast.Gt) else "<="
        )
        return applied(name, self.number(left), self.number(right))

    def _spline(self, tree: ast.expr, is_natural: bool) -> Basis:
        given, label = self.arguments(tree), self.factor.label
        value, degree = self.number(given["x"]), self._whole(given.get("degree"), 3, 1, 3)
        least = 1 if is_natural else degree
        count = self._whole(given.get("df"), least, least, MOST_FREEDOM) - least
        if "df" in given and "knots" in given:
            raise self.error(tree, "give a spline df or knots, and not both")
        inner = sorted(self._constants(given["knots"])) if "knots" in given else []
        outer = self._constants(given["Boundary.knots"]) if "Boundary.knots" in given else []
        if count or not outer:
            shares = np.linspace(0, 1, count + 2).clip(OUTER_SHARE, 1 - OUTER_SHARE)
            low, *found, high = self.screening.quantiles(label, value, shares)
            inner, outer = inner or found, outer or [low, high]
        knots = [*outer[:1], *inner, *outer[1:]]
        note = f"knots at {', '.join(f'{knot:g}' for knot in knots)}"
        if len(outer) != 2 or len(inner) > MOST_FREEDOM or (np.diff(knots) <= 0).any():
            raise self.error(
                tree,
                f"{label} would have {note}, which must rise; lower df, or give knots=c(...) "
                "between Boundary.knots=c(LOW, HIGH)",
            )
        return Basis(spline_basis(value, inner, outer, degree, is_natural), note)

    def _polynomial(self, tree: ast.expr) -> Basis:
        given, label = self.arguments(tree), self.factor.label
        value, degree = self.number(given["x"]), self._whole(given["degree"], 1, 1, MOST_DEGREE)
        if self._whole(given.get("raw"), 0, 0, 1):
            return Basis([applied("^", value, n + 1) for n in range(degree)])
        value = self.screening.standardised(label, value)
        powers = [applied("^", value, n + 1) for n in range(2 * degree - 1)]
        moments, rows = self.screening.sums(label, powers)
        try:
            basis = polynomial_basis(value, np.array([rows, *moments[0], moments[1, degree - 1]]))
        except np.linalg.LinAlgError:
            raise self.error(tree, f"{label} needs more than {degree} different values") from None
        return Basis(basis, "orthogonal polynomial")

    def _word(self, tree: ast.AST) -> Word | None:
        return self.formula.words[tree.id] if isinstance(tree, ast.Name) else None

    def _items(self, tree: ast.expr) -> Sequence[ast.expr]:
        if isinstance(tree, ast.Call) and function_of(self.formula, tree) == "c" and tree.args:
            return tree.args
        return tree.elts if isinstance(tree, ast.List | ast.Tuple) and tree.elts else [tree]

    def _constants(self, tree: ast.expr) -> list[float]:
        try:
            numbers = [float(ast.literal_eval(item)) for item in self._items(tree)]
        except (ValueError, TypeError, OverflowError):
            numbers = [np.nan]
        if not np.isfinite(numbers).all():
            raise self.error(tree, "there must be a number here, or a list such as c(40, 60)")
        return numbers

    def _whole(self, tree: ast.expr | None, default: int, least: int, most: int) -> Any:
        found = [default] if tree is None else self._constants(tree)
        if tree and (len(found) > 1 or found[0] not in range(least, most + 1)):
            raise self.error(
                tree, f"{self.factor.label} needs a whole number from {least} to {most}"
            )
        return int(found[0])

    def _places(self, levels: Categories, tree: ast.expr) -> list[int]:
        places = []
        for item in self._items(tree):
            word = self._word(item)
            if word and word.kind == "column":
                raise self.error(item, "a category goes in quotes")
            name = word.text if word else f"{self._constants(item)[0]:.15g}"
            if (place := levels.find(name)) is None:
                raise self.error(item, no_category(levels, name))
            places.append(place)
        return places


def no_category(levels: Categories, name: str) -> str:
    names = listed([*map(levels.name, levels.order)])
    problem = f"'{levels.column.title}' has no category '{name}'; it has {names}"
    return f"{problem}. {FOLDED}" if levels.column.is_folded else problem
