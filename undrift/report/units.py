"""How scores are named and written. People read percentages, and data files hold fractions."""

import math
from dataclasses import dataclass

_SHARES = (
    "accuracy",
    "f1",
    "auroc",
    "c_index",
    "pr_auc",
    "sensitivity",
    "specificity",
    "precision",
    "recall",
    "exact_match",
)
_ERRORS = ("rmse", "mae", "loss", "brier", "error", "perplexity", "distance", "epsilon", "seconds")
_SPELT = {
    "f1": "F1",
    "rmse": "RMSE",
    "auroc": "AUROC",
    "c index": "C-index",
    "pr auc": "PR-AUC",
    "val ": "validation ",
}


def is_share(metric: str) -> bool:
    return metric.endswith(_SHARES)


def is_error(metric: str) -> bool:
    return metric.endswith(_ERRORS)


def title(key: str) -> str:
    words = key.replace("_", " ")
    for plain, spelt in _SPELT.items():
        words = words.replace(plain, spelt)
    return words


@dataclass(frozen=True)
class Unit:
    key: str
    run_metric: str = ""
    """What a key such as `personal_worst_tenth` is a score of."""

    @property
    def is_share(self) -> bool:
        return is_share(self.run_metric if "worst" in self.key else self.key)

    @property
    def factor(self) -> int:
        return 100 if self.is_share else 1

    @property
    def heading(self) -> str:
        return f"{title(self.key)} (%)" if self.is_share else title(self.key)

    @property
    def points(self) -> str:
        return " points" if self.is_share else ""

    def number(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None else self._written(value * self.factor, ".1f", sign)

    def amount(self, value: float) -> str:
        return f"{self.number(value)}%" if self.is_share else self.number(value)

    def is_bounded(self, low: float | None, high: float | None) -> bool:
        return (
            low is not None and high is not None and high - low < (2 if self.is_share else math.inf)
        )

    def interval(self, low: float | None, high: float | None) -> str:
        is_bounded = self.is_bounded(low, high)
        return f"{self.number(low)} to {self.number(high)}" if is_bounded else "unbounded"

    def _written(self, value: float, of_share: str, sign: str = "") -> str:
        form = of_share if self.is_share else ".2e" if self.key == "distance" else ".4g"
        return format(value, f"{sign}z{form}")


def listed(names: list[str], last: str = "and", most: int = 3) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} others"]
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def ratio(first: float, second: float) -> str:
    times = first / second if second else 1
    if 0.95 < times < 1.05:
        return "about the same"
    return f"{times:,.0f} times the" if times >= 10 else f"{times:.2g} times the"
