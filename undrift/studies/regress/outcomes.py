"""The left side of a formula: what is predicted, and so the family."""

import ast
from dataclasses import dataclass

from conf.errors import BadInputError
from conf.validation import listed
from strategies.queries.regression.screening import Kind
from task.data.public import event_names
from task.data.signature import key
from task.objectives.events import happened
from task.readers.tables.events import INVERTED
from task.regression.expressions import Expression, among
from task.regression.families import Family
from task.regression.model import Named
from undrift.studies.regress.screening import not_finite
from undrift.studies.regress.settings import Options
from undrift.studies.regress.variables import Categories, Variables, function_of, no_category


class NeedsCategoriesError(Exception):
    """The outcome's numbers are classes, so the sites must read it again."""


@dataclass(frozen=True)
class Outcome:
    family: Family
    names: list[str]
    """For the table's column `outcome`."""
    measured: list[Named]
    references: list[Named]
    words: str
    """What is modelled, for a sentence."""


def outcome_of(variables: Variables, options: Options, has_offset: bool) -> Outcome:
    tree, label = variables.factor.tree, variables.factor.label
    is_survival = function_of(variables.formula, tree) == "Surv"
    wants_survival = options.family == "cox" or options.target == "survival" or options.duration
    if is_survival:
        if options.family not in (None, "cox") or options.target not in (None, "survival"):
            raise variables.error(tree, "Surv() is fitted by family=cox")
        return _survival(variables, options)
    if wants_survival:
        raise variables.error(tree, "for survival, the outcome is Surv(TIME, EVENT)")
    family = options.family or ("logistic" if options.target == "class" else None)
    levels = variables.categories(tree)
    if (options.positive or levels) and (
        family not in (None, "logistic") or options.target == "number"
    ):
        raise variables.error(tree, f"{label} is a class, which only family=logistic fits")
    if options.positive:
        other, event = event_names(options.positive)
        words = f"{label} being {' or '.join(options.positive)}"
        measured = Named(
            name=f"{label}={event}", value=_positive(variables, tree, options.positive)
        )
        return Outcome("logistic", [f"{event} vs {other}"], [measured], [], words)
    if levels:
        return _classes(variables, levels)
    value = variables.number(tree)
    kind = _kind(variables, value)
    return _number(label, value, kind, family or _family(label, kind, options, has_offset))


def _kind(variables: Variables, value: Expression) -> Kind:
    if value.is_condition:  # whose support is checked with the model's
        return variables.screening.kinds([value])[0]
    return variables.screening.kind(variables.factor.label, value)


def _family(label: str, kind: Kind, options: Options, has_offset: bool) -> Family:
    is_count = not (kind.negative or kind.fractional or kind.invalid)
    if options.target == "number" or not is_count:
        return "poisson" if is_count and has_offset else "linear"
    if not kind.above_one and has_offset:
        raise BadInputError(f"{label} is 0 or 1 and has an offset; set family=poisson or logistic")
    if kind.above_one and not kind.not_one_or_two:
        raise BadInputError(
            f"{label} is 1 or 2; name the event, as in task.positive=2, or set family=linear"
        )
    if has_offset:
        return "poisson"
    return "linear" if kind.above_one else "logistic"


def _number(label: str, value: Expression, kind: Kind, family: Family) -> Outcome:
    measured, is_count = [Named(name=label, value=value)], not (kind.negative or kind.fractional)
    if kind.invalid:
        raise not_finite([label])
    if family != "linear" and not is_count:
        needed = "counts" if family == "poisson" else "classes"
        raise BadInputError(
            f"family={family} needs {needed}, and {label} has negative numbers or fractions"
        )
    if family != "logistic":
        return Outcome(family, [label], measured, [], label)
    if kind.above_one:
        if value.operation != "column":
            raise BadInputError(f"family=logistic needs {label} to be 0 or 1")
        raise NeedsCategoriesError(value.column)
    return Outcome(
        family, ["1 vs 0"], measured, [], label if value.is_condition else f"{label} being 1"
    )


def _classes(variables: Variables, levels: Categories) -> Outcome:
    [levels] = variables.present(levels)
    first, *others = levels.order
    if not others:
        raise BadInputError(
            f"every complete row has {levels.label(first)}, so there is nothing to fit"
        )
    reference, *measured = (
        Named(name=levels.label(n), value=levels.indicator(n)) for n in levels.order
    )
    names = [f"{levels.name(place)} vs {levels.name(first)}" for place in others]
    classes = " or ".join(map(levels.name, others))
    words = f"{levels.column.title} being {classes} rather than {levels.name(first)}"
    return Outcome("logistic", names, measured, [reference], words)


def _positive(variables: Variables, tree: ast.expr, names: list[str]) -> Expression:
    if levels := variables.categories(tree):
        places = [levels.find(name) for name in names]
        for name in (name for name, place in zip(names, places, strict=True) if place is None):
            raise BadInputError(f"task.positive: {no_category(levels, name)}")
        return levels.indicator(*(place for place in places if place is not None))
    value = variables.number(tree)
    try:
        numbers = [*map(float, names)]
        kinds = variables.screening.kinds([among(value, [number]) for number in numbers])
    except ValueError:
        raise BadInputError(
            f"task.positive={listed(names)} is no number, as the outcome is"
        ) from None
    for name in (name for name, kind in zip(names, kinds, strict=True) if not kind.nonzero):
        raise BadInputError(
            f"no complete row has task.positive={name}, or too few people at each site"
        )
    return among(value, numbers)


def _survival(variables: Variables, options: Options) -> Outcome:
    given, label = variables.arguments(variables.factor.tree), variables.factor.label
    time, tree = variables.number(given["time"]), given["event"]
    is_clear = True
    if options.positive:
        event = _positive(variables, tree, options.positive)
    elif levels := variables.categories(tree):
        meanings = {place: happened(levels.name(place)) for place in levels.order}
        event = levels.indicator(*(place for place in meanings if meanings[place]))
        is_clear = None not in meanings.values()
    else:
        event = variables.number(tree)
    if isinstance(tree, ast.Name) and not options.positive:
        is_clear &= not any(word in key(variables.formula.words[tree.id].text) for word in INVERTED)
    of_time, of_event = _kind(variables, time), _kind(variables, event)
    if of_time.invalid or of_event.invalid:
        raise not_finite([label])
    if not is_clear or of_event.negative or of_event.fractional or of_event.above_one:
        raise variables.error(
            tree,
            "it is not clear which value is the event; name it with task.positive=VALUE, or as in "
            "Surv(days, status == 2)",
        )
    if of_time.negative:
        raise variables.error(given["time"], "some times are negative")
    titles = [
        listed(sorted(variables.columns[name].title for name in each.columns()))
        for each in (event, time)
    ]
    measured = [Named(name=titles[0], value=event), Named(name=titles[1], value=time)]
    return Outcome(
        "cox", [titles[0]], measured, [], f"the time ({titles[1]}) to the event ({titles[0]})"
    )
