"""The right side of a formula, as the model's terms. Categories are coded as R codes them."""

import ast
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from conf import schema
from conf.errors import BadInputError
from task.data.signature import key
from task.regression.expressions import Expression, column, product
from task.regression.model import Model, Named
from task.regression.solver import MOST_COEFFICIENTS
from undrift.studies.backend import Sites
from undrift.studies.regress.formula import Factor, Formula
from undrift.studies.regress.outcomes import Outcome, outcome_of
from undrift.studies.regress.screening import Screening
from undrift.studies.regress.settings import Options
from undrift.studies.regress.variables import (
    FOLDED,
    Basis,
    Categories,
    Variables,
    function_of,
    required_columns,
)

log = logging.getLogger("undrift")


class Term(NamedTuple):
    name: str
    value: Expression
    note: str = ""
    group: str = ""
    """The term of the formula that it is one column of."""
    is_basis: bool = False
    """Whether it is part of a curve, and means little alone."""


@dataclass(frozen=True)
class Design:
    model: Model
    terms: list[Term]
    outcome: Outcome
    variables: Variables


def design_of(formula: Formula, sites: Sites, options: Options) -> Design:
    variables = _variables(formula, sites)
    plain, special = list[tuple[Factor, ...]](), {"offset": list[Named](), "strata": list[Named]()}
    for term in formula.terms:
        own, name = replace(variables, factor=term[0]), function_of(formula, term[0].tree)
        if name in special and not term[1:]:
            special[name] += _offset(own) if name == "offset" else _strata(own)
        else:
            plain.append(term)
    outcome = outcome_of(variables, options, bool(special["offset"]))
    if special["offset"] and len(outcome.names) > 1:
        raise BadInputError("an outcome of three or more classes can have no offset")
    has_intercept = formula.has_intercept or outcome.family == "cox" or bool(special["strata"])
    terms, references = _terms(variables, plain, has_intercept)
    terms += _missing_terms(variables)
    if (count := len(outcome.names) * (len(terms) + 1)) > MOST_COEFFICIENTS:
        raise _too_many(count)
    used = {name for each in outcome.measured for name in each.value.columns()}
    for factor in (f for term in plain for f in term if isinstance(f.tree, ast.Name)):
        if key(factor.label.strip("`")) in used and len(used) == 1:
            raise formula.error(
                factor.span, f"{factor.label} is the outcome, so it cannot be a term"
            )
    model = Model(
        family=outcome.family,
        required=variables.screening.required,
        terms=[Named(name=term.name, value=term.value) for term in terms],
        outcomes=outcome.measured,
        offsets=special["offset"],
        strata=special["strata"],
        references=[*outcome.references, *references],
    )
    for name in sorted({name for each in model.measured for name in each.value.columns()}):
        if variables.columns[name].is_folded:
            log.warning(
                "Column '%s' has rare categories. %s", variables.columns[name].title, FOLDED
            )
    return Design(model, terms, outcome, variables)


def _variables(formula: Formula, sites: Sites) -> Variables:
    """A column in `task.indicators` keeps its rows, with its mean in their empty cells."""
    task, columns = sites.config.task, {key(c.name): c for c in sites.signature.columns}
    assert isinstance(task, schema.Table)
    needed = [*map(key, required_columns(formula))]
    of_outcome = {*map(key, required_columns(replace(formula, terms=[])))}
    listed = needed if task.indicators is True else [*map(key, task.indicators or [])]
    kept = [name for name in needed if name in listed and name not in of_outcome]
    required, fills = [name for name in needed if name not in kept], dict.fromkeys(kept, -1.0)
    for name in (name for name in kept if columns[name].categories is None):
        screening = Screening(sites, [*required, name])
        fills[name] = screening.mean_and_deviation(columns[name].title, column(name))[0]
    return Variables(formula, formula.outcome, columns, Screening(sites, required), fills)


def _offset(variables: Variables) -> list[Named]:
    value = variables.number(variables.arguments(variables.factor.tree)["x"])
    return [Named(name=variables.factor.label, value=value)]


def _strata(variables: Variables) -> list[Named]:
    tree, label = variables.factor.tree, variables.factor.label
    assert isinstance(tree, ast.Call)
    if tree.keywords or not tree.args:
        raise variables.error(tree, "strata() takes one or more columns")
    values = [
        column(levels.column.name, -1.0)
        if (levels := variables.categories(each))
        else variables.number(each)
        for each in tree.args
    ]
    return [Named(name=label, value=value) for value in values]


def _terms(
    variables: Variables, formula_terms: Sequence[tuple[Factor, ...]], has_intercept: bool
) -> tuple[list[Term], list[Named]]:
    """A factor loses its reference category if the term without that factor is in the model too.

    Without an intercept, the first factor that stands alone keeps every category.
    """
    factors = dict.fromkeys(factor for term in formula_terms for factor in term)
    values = {factor: replace(variables, factor=factor).value(factor.tree) for factor in factors}
    found = {f: value for f, value in values.items() if isinstance(value, Categories)}
    values |= dict(zip(found, variables.present(*found.values()), strict=True))
    spanned = [set[Factor]()] if has_intercept else []
    terms, references = list[Term](), dict[str, Named]()
    for term in formula_terms:
        each = []
        for factor in term:
            if isinstance(value := values[factor], Basis):
                each.append(_of_basis(variables, factor, value))
                continue
            first, *others = value.order
            rest, note = {*term} - {factor}, ""
            if any(rest <= earlier for earlier in spanned) if rest else set() in spanned:
                note = f"against {value.label(first)}"
                references[note] = Named(name=value.label(first), value=value.indicator(first))
            elif not rest:
                spanned.append(set())
            places = others if note and others else value.order
            each.append(
                [Term(value.label(n), value.indicator(n), note, value.column.title) for n in places]
            )
        if (count := len(terms) + math.prod(map(len, each))) > MOST_COEFFICIENTS:
            raise _too_many(count)
        terms += [_interaction(parts[::-1]) for parts in itertools.product(*each[::-1])]
        spanned.append({*term})
    return terms, [*references.values()]


def _of_basis(variables: Variables, factor: Factor, basis: Basis) -> list[Term]:
    [first, *others], name = basis.values, factor.label
    if isinstance(factor.tree, ast.Name):
        name = variables.columns[first.column].title
    if not others:
        return [Term(name, first, basis.note, name)]
    return [
        Term(f"{name}[{n}]", value, basis.note, name, True)
        for n, value in enumerate(basis.values, 1)
    ]


def _interaction(parts: Sequence[Term]) -> Term:
    names, values, notes, groups, are_bases = zip(*parts, strict=True)
    note = "; ".join(filter(None, notes))
    return Term(":".join(names), product(*values), note, ":".join(groups), any(are_bases))


def _missing_terms(variables: Variables) -> list[Term]:
    if not (flags := [Expression(operation="missing", column=name) for name in variables.fills]):
        return []
    terms = []
    for flag, kind in zip(flags, variables.screening.kinds(flags), strict=True):
        found = variables.columns[flag.column]
        name, fill = f"{found.title} missing", variables.fills[flag.column]
        if kind.nonzero:
            terms.append(Term(name, flag, "" if found.categories else f"taken as {fill:.6g}", name))
    return terms


def _too_many(count: int) -> BadInputError:
    return BadInputError(
        f"a regression may have {MOST_COEFFICIENTS:,} coefficients, and this has {count:,} or "
        "more; strata(COLUMN) gives each category an intercept at no cost"
    )
