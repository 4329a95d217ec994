"""The table of cohorts with which a paper begins: a column for the total and for each site."""

import csv
import functools
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from task.cells import as_text
from task.data.profile import Variable
from task.data.signature import OTHER, sort_classes
from undrift.studies.describe.description import Description, counts_of

WITHHELD, AT_LEAST, MINUS = "*", "≥", "\N{MINUS SIGN}"
MOST_CATEGORIES = 20
CAPTION = (
    "The sites' rows. A category's percentage is of the rows that have a value. SMD is the largest "
    "standardised difference between a site and the others. * is withheld, since too few people "
    "stand behind it or behind a cell that it would reveal. A total marked ≥ leaves out the sites "
    "that withheld it, and so does a category's percentage. The total's quartiles are "
    "estimates. The category other has any that are too rare at a site to be named."
)
Rows = list[list[str]]


def table1(description: Description) -> Rows:
    """Return a header, and a row for each statistic."""
    profiles = [description.total, *description.sites.values()]
    rows = [["", "Total", *description.sites], ["Rows", *(_whole(p.rows) for p in profiles)]]
    if any(profile.people < profile.rows for profile in profiles[1:] or profiles):
        rows.append(["People", *(_whole(profile.people) for profile in profiles)])
    if any(left := [profile.no_outcome for profile in profiles]):
        total, *cells = map(_whole, left)
        rows.append(["Left out, with no outcome", _at_least(total, left), *cells])
    gaps = ["SMD", *[""] * (len(rows) - 1)]
    for name, total_of_column in description.total.variables.items():
        variables = [total_of_column, *description.column(name).values()]
        lines = [*_lines(variables, [profile.rows for profile in profiles])]
        rows += lines
        gaps += [_largest([*description.differences[name].values()]), *[""] * (len(lines) - 1)]
    if len(description.sites) < 2:  # one site's column would repeat the total
        return [row[:2] for row in rows]
    return [[*row, gap] for row, gap in zip(rows, gaps, strict=True)]


def table1_csv(rows: Rows) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_text, r) for r in rows)
    return text.getvalue().encode("utf-8-sig")  # or Excel garbles ≥


def shown_categories(variables: Sequence[Variable]) -> list[str]:
    """Return the commonest in their usual order. `variables` begin with the total."""
    names = dict.fromkeys(name for variable in variables for name in counts_of(variable))
    total = counts_of(variables[0])
    kept = {*sorted(names, key=lambda n: -np.nan_to_num(total.get(n, 0)))[:MOST_CATEGORIES]}
    # Small sites have it for names that the others show.
    has_other = total.get(OTHER, 0) > 0 or all(OTHER in counts_of(each) for each in variables)
    return [*sort_classes(kept - {OTHER}), *(kept & {OTHER} if has_other else ())]


def _lines(variables: Sequence[Variable], rows: Sequence[float]) -> Iterator[list[str]]:
    total, title = variables[0], variables[0].title
    numeric = [variable for variable in variables if variable.counts is None and variable.filled]

    def line(words: str, cell: Callable[[Variable], str], is_numeric: bool = True) -> list[str]:
        fits = (v.filled != 0 and (v.counts is None) == is_numeric for v in variables)
        return [words, *(cell(v) if fit else "" for v, fit in zip(variables, fits, strict=True))]

    if total.is_binary and all(v.is_binary or math.isnan(v.mean) for v in numeric):
        cells = line(f"{title}: 1, n (%)", lambda v: _flagged(_ones(v), v.mean))
        if parts := [_ones(variable) for variable in numeric[1:]]:
            cells[1] = _at_least(_flagged(np.nansum(parts) or math.nan, total.mean), parts)
        yield cells
    elif numeric:
        yield line(f"{title}, mean (SD)", _moments)
        yield line(f"{title}, median [quartiles]", _quartiles)
    names = shown_categories(variables)
    for name in names:
        cells = line(f"{title}: {name}, n (%)", functools.partial(_category, name), False)
        cells[1] = _at_least(cells[1], [_held(v, name) for v in variables[1:]])
        yield cells
    if (more := len(counts_of(total).keys() - {*names, OTHER})) > 0:
        yield [f"{title}: {more:,} more in description.json", *[""] * len(variables)]
    if any(variable.missing for variable in variables) or not (numeric or names):
        first, *cells = (_counted(v.missing, n) for v, n in zip(variables, rows, strict=True))
        yield [f"{title}: missing, n (%)", _at_least(first, [v.missing for v in variables]), *cells]


def _ones(variable: Variable) -> float:
    """Without its missing rows, only their share is known."""
    return math.nan if math.isnan(variable.missing) else variable.mean * variable.filled


def _flagged(ones: float, share: float) -> str:
    return f"{_whole(ones)} ({100 * share:.1f})" if share > 0 else _whole(ones)


def _category(name: str, variable: Variable) -> str:
    return _counted(_held(variable, name), variable.among.get(name, variable.filled))


def _held(variable: Variable, name: str) -> float:
    """A category that a site does not name may be among its rare ones."""
    return counts_of(variable).get(name, math.nan if counts_of(variable).get(OTHER) else 0)


def _at_least(cell: str, parts: Sequence[float]) -> str:
    return AT_LEAST + cell if cell[:1].isdigit() and any(map(math.isnan, parts)) else cell


def _whole(count: float) -> str:
    return WITHHELD if math.isnan(count) else f"{count:,.0f}"


def _counted(count: float, among: float) -> str:
    return f"{_whole(count)} ({100 * count / among:.1f})" if count > 0 < among else _whole(count)


def _number(value: float, variable: Variable) -> str:
    """Give the deviation three digits, or two where it is below 10."""
    size = variable.sd or abs(variable.mean) or 1
    digits = max(0, (2 if size >= 10 else 1) - math.floor(math.log10(size))) if size > 0 else 1
    text = f"{value:.3g}" if digits > 6 or abs(value) >= 1e12 else f"{value:z.{digits}f}"
    return MINUS + text[1:] if text.startswith("-") else text


def _moments(variable: Variable) -> str:
    if math.isnan(variable.mean):
        return WITHHELD
    return f"{_number(variable.mean, variable)} ({_number(variable.sd, variable)})"


def _quartiles(variable: Variable) -> str:
    low, median, high = (
        WITHHELD if math.isnan(q) else re.sub(r"\.0+$", "", _number(q, variable))
        for q in variable.quartiles
    )
    return WITHHELD if median == WITHHELD else f"{median} [{low}, {high}]"


def _largest(differences: Sequence[float]) -> str:
    known = [abs(difference) for difference in differences if not math.isnan(difference)]
    return "" if not known else f"{max(known):.2f}" if max(known) < 100 else ">100"
