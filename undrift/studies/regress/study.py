"""From a formula to its folder: coefficients.csv, summary.json and the page."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conf import formats
from conf.errors import BadInputError
from conf.schema import Table
from conf.validation import listed, suggestion
from task.data.signature import key
from undrift.studies.backend import Backend, Sites
from undrift.studies.regress import by_site, columns, curves
from undrift.studies.regress.fitting import PooledFit
from undrift.studies.regress.formula import Formula, FormulaError, has_dot, parse, parse_variable
from undrift.studies.regress.outcomes import NeedsCategoriesError
from undrift.studies.regress.page import write_results
from undrift.studies.regress.settings import Request
from undrift.studies.regress.terms import Design, design_of
from undrift.studies.regress.variables import factor_columns

MOST_LISTED = 200


def regress(text: str, backend: Backend, arguments: Sequence[str]) -> Path:
    request = Request.of(backend, arguments)
    out = backend.folder((config := request.config()).out, "regression")
    try:
        formula = parse(text, columns.features(backend, config) if has_dot(text) else ())
        by = None if request.options.by is None else parse_variable(request.options.by)
        sites, design = _designed(request, formula, by)
        if by and design.model.family != "cox":
            raise BadInputError("by divides Kaplan-Meier curves, which need Surv(TIME, EVENT)")
        groups = curves.groups_of(by, design.variables) if by else curves.EVERYONE
    except FormulaError as error:
        if titles := columns.titles(backend, config):
            error.args = (f"{error}\nThe columns are {listed(titles, MOST_LISTED)}",)
        raise
    fit = PooledFit.of(
        sites, design, request.options, _is_stratified(sites, design, request.options.site_effect)
    )
    summary = _summary(
        fit, [name for name in backend.names(sites.config) if name not in sites.names]
    )
    if design.model.family == "cox":
        summary["proportional_hazards"] = fit.hazard_tests()
        summary["curves"] = curves.curves_of(fit, groups)
    write_results(out, summary)
    return out


def _designed(request: Request, formula: Formula, by: Formula | None) -> tuple[Sites, Design]:
    options, categories = request.options, factor_columns(formula)
    of_outcome = {key(word.text) for word in replace(formula, terms=[]).columns}
    for setting, title in (("label", options.label), ("duration", options.duration)):
        if title and key(title) not in of_outcome:
            raise BadInputError(
                f"task.{setting}={title} is not the formula's outcome; leave it out"
            )
    if by and isinstance(by.outcome.tree, ast.Name):  # whose numbers, if it has any, name groups
        used = {key(word.text) for word in formula.columns}
        categories += [word.text for word in by.columns if key(word.text) not in used]
    formulas = [formula, by] if by else [formula]
    categories += factor_columns(by) if by else []
    sites = _survey(request, formulas, categories)
    try:
        return sites, design_of(formula, sites, options)
    except NeedsCategoriesError as outcome:
        sites = _survey(request, formulas, [*categories, str(outcome)])
        return sites, design_of(formula, sites, options)


def _survey(request: Request, formulas: Sequence[Formula], categories: Sequence[str]) -> Sites:
    """The sites read only the columns that are named."""
    names = {key(word.text): word.text for formula in formulas for word in formula.columns}
    if not replace(formulas[0], terms=[]).columns:
        raise formulas[0].error(formulas[0].outcome.span, "the outcome names no column")
    config = request.config([*names.values()], categories)
    try:
        sites = request.backend.survey(config)
    except BadInputError:
        if titles := columns.titles(request.backend, request.config()):
            _refuse_unknown(formulas, titles)
        raise
    signature = sites.signature
    for title in (title for title in signature.dates if key(title) in names):
        raise BadInputError(
            f"column '{title}' holds dates; a regression needs numbers, such as days"
        )
    _refuse_unknown(formulas, [column.name for column in signature.columns])
    _refuse_absent(sites, formulas[0])
    return sites


def _refuse_absent(sites: Sites, formula: Formula) -> None:
    """A site that has another name for a column would lose every row."""
    task = sites.config.task
    assert isinstance(task, Table)
    for word in formula.columns:
        column = next(c for c in sites.signature.columns if key(c.name) == key(word.text))
        lacking = [
            name
            for name, told in sites.told.items()
            if key(column.name) not in {key(own.name) for own in told.signature.columns}
        ]
        if lacking and not (column.has_indicator or task.accepts(column.name)):
            raise BadInputError(
                f"there is no column '{word.text}' at {listed(lacking)}, so every row there would "
                "be left out. If it has another name, `undrift describe` drafts the rule for "
                f"task.harmonize. To go on without those rows, add \"task.accept=['{word.text}']\""
            )


def _refuse_unknown(formulas: Sequence[Formula], titles: Sequence[str]) -> None:
    known = {key(title): title for title in titles}
    for formula in formulas:
        for word in (word for word in formula.columns if key(word.text) not in known):
            hint = suggestion(key(word.text), known)
            raise formula.error(word.span, f"there is no column '{word.text}'{hint}") from None


def _is_stratified(sites: Sites, design: Design, chosen: str | None) -> bool:
    """Whether each site, or each stratum within it, fits an intercept of its own."""
    model, are_several = design.model, len(sites.names) > 1
    if model.family == "cox" and chosen == "none" and are_several:
        raise BadInputError(
            "site_effect=none would need every site's times of events in one place; Cox's model "
            "has a stratum for each site"
        )
    if model.strata and chosen == "none" and are_several:
        raise BadInputError("strata() lie within sites, so they cannot go with site_effect=none")
    if model.family == "cox" or model.strata:
        return True
    if design.variables.formula.has_intercept:
        return are_several and chosen != "none"
    if chosen == "intercept":
        raise BadInputError("site_effect=intercept needs a formula with an intercept")
    if not model.terms:
        raise BadInputError("the formula has no terms, and no intercept")
    return False


def _summary(fit: PooledFit, sat_out: list[str]) -> dict[str, Any]:
    sites, design, counts, model = fit.sites, fit.design, fit.counts, fit.design.model
    each, missing = by_site.inclusion(sites, design, counts.rows)
    own = by_site.own_estimates(fit) if len(sites.names) > 1 else {}
    for name, told in own.items():
        if counts.intercepts and told["intercepts"][-1] > 0 and not fit.fit.is_separated.any():
            each[name]["intercepts"] = told["intercepts"][:-1]
    table = fit.table()
    return {
        "format_version": formats.REGRESSION,
        "formula": design.variables.formula.text,
        "family": model.family,
        "outcome": design.outcome.words,
        "outcomes": design.outcome.names,
        "rows": counts.rows,
        "left_out": sum(sites.rows.values()) - counts.rows,
        "missing": missing,
        "patients": counts.patients,
        "events": round(fit.moments[0, len(model.terms)]) if model.has_events else None,
        "site_effect": "intercept" if counts.intercepts else "none",
        "strata": [*dict.fromkeys(stratum.name for stratum in model.strata)],
        "offsets": [offset.name for offset in model.offsets],
        "errors": fit.errors,
        "freedom": fit.fit.freedom if np.isfinite(fit.fit.freedom) else None,
        "penalty": fit.penalty,
        "is_masked": sites.config.egress.is_masked,
        "sites": each,
        "too_small": sat_out,
        "coefficients": [
            dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)
        ],
        "columns": [*table],
        "curve_terms": [term.name for term in design.terms if term.is_basis],
        "joint_tests": fit.joint_tests(),
        "agreement": by_site.agreement(fit, own) if own else [],
    }
