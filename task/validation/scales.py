"""The scale on which a score is near normal, where its interval is made and sites are pooled."""

import math
from enum import Enum
from typing import NamedTuple

from scipy import special

from task.objectives.base import Objective

LEVEL, LARGEST_LOG = 0.95, 700
_SHARES = {
    *("accuracy", "balanced_accuracy", "f1", "auroc", "pr_auc", "sensitivity", "specificity"),
    *("micro_f1", "macro_f1", "exact_match", "c_index"),
}
_POSITIVE = {"brier", "rmse", "mae", "last_value_rmse", "perplexity"}


class Estimate(NamedTuple):
    """NaN is what the rows do not define."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    centre: float = math.nan
    variance: float = math.nan
    """These two are on the score's scale."""


class Scale(Enum):
    PLAIN = "plain"
    LOG_ODDS = "log odds"
    LOG = "log"
    LOG_UNEXPLAINED = "log unexplained"
    """For R², the logarithm of what it lacks of 1, negated."""

    def forward(self, value: float) -> float:
        match self:
            case Scale.LOG_ODDS:
                return float(special.logit(value))
            case Scale.LOG:
                return math.log(value)
            case Scale.LOG_UNEXPLAINED:
                return -math.log1p(-value)
        return value

    def back(self, centre: float) -> float:
        match self:
            case Scale.LOG_ODDS:
                return float(special.expit(centre))
            case Scale.LOG:
                return math.exp(min(centre, LARGEST_LOG))
            case Scale.LOG_UNEXPLAINED:
                return -math.expm1(min(-centre, LARGEST_LOG))
        return centre

    def estimate(self, value: float, variance: float, freedom: float) -> Estimate:
        """`variance` is of the value itself. One outside its usual range cannot be pooled."""
        t = float(special.stdtrit(freedom, (1 + LEVEL) / 2))
        if self is Scale.LOG_ODDS and 0 < value < 1 and variance > 0:
            return share_of(value, value * (1 - value) / variance, t)
        room = {Scale.PLAIN: 1, Scale.LOG: value, Scale.LOG_UNEXPLAINED: 1 - value}.get(self, 0)
        if room <= 0:
            return Estimate(value, value - t * variance**0.5, value + t * variance**0.5)
        centre, variance = self.forward(value), variance / room**2
        low, high = (self.back(centre + side * t * variance**0.5) for side in (-1, 1))
        return Estimate(value, low, high, centre, variance)


def share_of(share: float, count: float, t: float = 1.96) -> Estimate:
    """Return Wilson's interval, which holds at 0 and 1 too, for a share of `count` people."""
    middle = (share * count + t**2 / 2) / (count + t**2)
    reach = t * math.sqrt(share * (1 - share) * count + t**2 / 4) / (count + t**2)
    low, high = max(0, min(share, middle - reach)), min(1, max(share, middle + reach))
    yes, no = share * count + 0.5, (1 - share) * count + 0.5
    return Estimate(share, low, high, math.log(yes / no), 1 / yes + 1 / no)


def scale_of(objective: Objective, name: str) -> Scale:
    if name in _SHARES:
        return Scale.LOG_ODDS
    is_our_loss = name == "loss" and type(objective).loss.__module__.startswith("task.objectives.")
    if name in _POSITIVE or is_our_loss:
        return Scale.LOG
    return Scale.LOG_UNEXPLAINED if name == "r2" else Scale.PLAIN
