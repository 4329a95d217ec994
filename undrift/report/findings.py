"""What a comparison finds for each method on each problem."""

from dataclasses import dataclass, field
from typing import Any

from undrift.report.gathering import Found
from undrift.report.statistics import Estimate, PairedTest


@dataclass(frozen=True)
class Method:
    label: str
    seeds: list[int]
    """Of the completed runs, which all the figures are over."""
    unfinished: list[dict[str, Any]]
    """The seed, status and reason of each other run."""
    has_global_model: bool
    scores: dict[str, Estimate]
    costs: dict[str, float]
    worse_than_local: float | None
    """How many clients do worse than with `local`, on average over the shared seeds."""
    runs: list[Found] = field(repr=False)


@dataclass(frozen=True)
class Problem:
    label: str
    metric: str
    is_lower_better: bool
    methods: list[Method]
    """Best first."""
    tests: list[PairedTest]

    answer: str = ""
