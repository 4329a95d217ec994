"""The table of coefficients: Wald intervals and tests."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from conf.validation import listed
from task.cells import Table

log = logging.getLogger("undrift")

LEVEL = 0.95
ALIASED = "left out: constant, or collinear with earlier terms"
SEPARATED = "separated: no finite estimate"


def wald_table(
    outcomes: Sequence[str],
    terms: Sequence[str],
    values: np.ndarray,
    errors: np.ndarray,
    freedom: float,
    ratio: str,
    note: Callable[[int, int], str],
) -> Table:
    """Return a row for each outcome and term. `freedom` is of Student's t, and may be infinite.

    `ratio` names a coefficient's exponential, if that means anything.
    """
    from scipy import special  # slow to import

    reach = special.stdtrit(freedom, (1 + LEVEL) / 2) * errors
    with np.errstate(all="ignore"):
        numbers = {"coefficient": values, "std_error": errors}
        numbers |= {"low": values - reach, "high": values + reach}
        numbers["p_value"] = 2 * special.stdtr(freedom, -np.abs(values / errors))
        for ending, name in (("", "coefficient"), ("_low", "low"), ("_high", "high")):
            numbers |= {ratio + ending: np.exp(numbers[name])} if ratio else {}
    places = [*np.ndindex(values.shape)]
    return {
        "outcome": [outcomes[outcome] for outcome, _ in places],
        "term": [terms[term] for _, term in places],
        **{name: array.ravel().tolist() for name, array in numbers.items()},
        "note": [note(*place) for place in places],
    }


def warn_of_unfitted(aliased: Sequence[str], separated: Sequence[str]) -> None:
    if aliased:
        log.warning("Left out, as constant or collinear with earlier terms: %s", listed(aliased))
    if separated:
        log.warning(
            "These terms predict some rows perfectly, so they have no finite estimate: %s. "
            "strategy.penalty=1 gives one",
            listed(separated),
        )
