"""The negative log-likelihoods of logistic, multinomial, linear and Poisson regression."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from task.regression.sums import Intercepts, Sums, fit_intercepts

Family = Literal["logistic", "linear", "poisson", "cox"]
LONG_STEP = 10
"""In log odds."""
CHUNK_ROWS = 4096
"""So that a chunk is still in the processor's cache when it is multiplied."""


@dataclass(frozen=True)
class Derivatives:
    """Of the summed loss in each row's outputs, of which a class but the first has one."""

    loss: float
    slopes: np.ndarray
    variances: np.ndarray
    means: np.ndarray

    def curvatures(self, first: int, second: int) -> np.ndarray:
        if first == second:
            return self.variances[:, first]
        return -self.means[:, first] * self.means[:, second]


def derivatives(family: Family, outputs: np.ndarray, outcomes: np.ndarray) -> Derivatives:
    if family == "linear":
        slopes = outputs - outcomes
        return Derivatives(
            float(np.vdot(slopes, slopes)) / 2, slopes, np.ones_like(slopes), outputs
        )
    if family == "poisson":
        means = np.exp(outputs)
        return Derivatives(
            float((means - outcomes * outputs).sum()), means - outcomes, means, means
        )
    top = outputs.max(1, keepdims=True).clip(0)
    odds = np.exp(outputs - top)
    total = odds.sum(1, keepdims=True) + np.exp(-top)
    losses = np.log(total) + (top - (outcomes * outputs).sum(1, keepdims=True))
    means = odds / total
    return Derivatives(float(losses.sum()), means - outcomes, means * (1 - means), means)


def own_intercepts(family: Family, outputs: np.ndarray, outcomes: np.ndarray) -> Intercepts:
    """Return what these rows would add to each output."""
    count = outputs.shape[1]

    def at(own: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        found = derivatives(family, outputs + own, outcomes)
        hessian = [found.curvatures(*pair).sum() for pair in np.ndindex(count, count)]
        return found.loss, found.slopes.sum(0), np.reshape(hessian, (count, count))

    if family == "linear":
        start = (outcomes - outputs).mean(0)
    elif family == "poisson":
        start = np.log(outcomes.sum(0) / np.exp(outputs).sum(0))
    else:
        counts = outcomes.sum(0)
        start = np.log((counts + 0.5) / (len(outcomes) - counts.sum() + 0.5)) - outputs.mean(0)
    reach = np.ptp(outputs) + LONG_STEP if family == "logistic" else np.inf
    return fit_intercepts(at, start, len(outputs), reach)


def is_informative(family: Family, outcomes: np.ndarray) -> bool:
    """Whether rows that have an intercept of their own still say anything of the other terms."""
    if len(outcomes) < 2:
        return False
    if family == "logistic":
        return bool((outcomes != outcomes[0]).any())
    return family == "linear" or bool(outcomes[:, 0].any())


def glm_sums(
    family: Family,
    inputs: np.ndarray,
    outcomes: np.ndarray,
    outputs: np.ndarray,
    has_own_intercepts: bool,
    wants_scores: bool,
) -> tuple[Sums, np.ndarray | None]:
    """The first of the `inputs` is 1. A row's score is its term of the gradient."""
    own = own_intercepts(family, outputs, outcomes) if has_own_intercepts else None
    found = derivatives(family, outputs + own.values if own else outputs, outcomes)
    count, width = outputs.shape[1], inputs.shape[1]
    hessian = np.zeros((count, width, count, width))
    for first, second in itertools.combinations_with_replacement(range(count), 2):
        products = weighted_products(inputs, np.abs(found.curvatures(first, second)))
        hessian[first, :, second] = hessian[second, :, first] = (
            products if first == second else -products
        )
    gradient, squares = found.slopes.T @ inputs, np.square(found.slopes).sum(0)
    sums = Sums(found.loss, gradient, hessian.reshape(gradient.size, -1), squares)
    scores = None
    if wants_scores:
        scores = (found.slopes[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)
    if own and scores is not None:
        scores -= found.slopes @ own.inverse @ sums.hessian[::width]
    return sums.with_own_intercepts(0, own.inverse) if own else sums, scores


def weighted_products(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum of each row's outer product times its weight, which is never negative."""
    total, roots = np.zeros(2 * [inputs.shape[1]]), np.sqrt(weights)[:, None]
    for start in range(0, len(inputs), CHUNK_ROWS):
        chunk = inputs[start : start + CHUNK_ROWS] * roots[start : start + CHUNK_ROWS]
        total += chunk.T @ chunk
    return total
