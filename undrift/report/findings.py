"""What a comparison finds for each method on each problem."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from undrift.report.gathering import ReportedRun
from undrift.report.units import Unit
from undrift.statistics.gains import Gain, PairedTest
from undrift.statistics.intervals import Estimate


@dataclass(frozen=True)
class Method:
    label: str
    seeds: list[int]
    """Of the completed runs, which all the scores and costs are over."""
    unfinished: list[dict[str, Any]]
    """The seed, status and reason of each other run."""
    has_global_model: bool
    scores: dict[str, Estimate]
    costs: dict[str, float]
    worse_than_local: float | None
    """How many clients do worse than with `local`, on average over the shared seeds."""
    runs: list[ReportedRun] = field(repr=False)
    name: str = ""
    """A short label, which is the same on every problem."""
    site_gains: dict[str, Gain] = field(default_factory=dict)
    """Over `local`, for each named site, in the runs' own metric."""
    client_gains: dict[int, dict[str, float]] = field(default_factory=dict)
    """The same for each seed and client."""


@dataclass(frozen=True)
class Problem:
    label: str
    metric: str
    is_lower_better: bool
    methods: list[Method]
    """Best first."""
    tests: list[PairedTest]

    answer: str = ""
    next_command: str = ""
    run_metric: str = "accuracy"
    """The score that the runs themselves followed."""
    constant: dict[str, Estimate] = field(default_factory=dict)
    """The test scores of a predictor that ignores its input."""
    legend: list[str] = field(default_factory=list)
    """The names of the methods of all problems. A place in it fixes a method's colour."""

    @property
    def sign(self) -> int:
        return -1 if self.is_lower_better else 1

    def unit(self, key: str | None = None) -> Unit:
        return Unit(key or self.metric, self.run_metric)

    def style(self, method: Method) -> int:
        return self.legend.index(method.name)

    def named(self, name: str | None) -> Method | None:
        return next((method for method in self.methods if method.name == name), None)

    def test(self, first: Method, second: Method) -> PairedTest | None:
        pair = {first.label, second.label}
        return next((test for test in self.tests if {test.first, test.second} == pair), None)


def short_settings(problems: Sequence[Problem]) -> tuple[str, list[str]]:
    """Return what the problems' labels share, and for each what sets it apart."""
    labels = [problem.label.split() for problem in problems]
    shared = (
        [word for word in labels[0] if all(word in label for label in labels)] if labels else []
    )
    own = [[word for word in label if word not in shared] or shared[:1] for label in labels]
    return _shortened(shared), [*map(_shortened, own)]


def _shortened(words: Sequence[str]) -> str:
    text = " ".join(words).replace("partition=dirichlet partition.alpha", "partition.alpha")
    text = text.replace("partition.alpha", "\N{GREEK SMALL LETTER ALPHA}")
    for obvious in ("task=", "partition=", "partition.", "task."):
        text = text.replace(obvious, "")
    return text
