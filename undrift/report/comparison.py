"""The figures of a comparison, as comparison.json holds them."""

import json
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conf.errors import BadInputError
from undrift.report.findings import Method, Problem
from undrift.report.gathering import SWEEP_FILE, Found, Methods, gather
from undrift.report.statistics import estimate, paired_tests
from undrift.report.tables import table_text
from undrift.report.wording import answer, is_error

SCORES = (
    "distance",
    "test_accuracy",
    "test_f1",
    "test_rmse",
    "personal_accuracy",
    "personal_rmse",
    "personal_worst_tenth",
    "new_client_accuracy",
    "new_client_rmse",
    "unseen_accuracy",
    "epsilon",
)
COSTS = ("bytes_up", "bytes_down", "seconds")


@dataclass(frozen=True)
class Comparison:
    problems: list[Problem]
    left_out: list[str]
    sweeps: list[dict[str, Any]]

    @property
    def answer(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0].answer
        return "\n".join(f"{problem.label}: {problem.answer}" for problem in self.problems)

    def __str__(self) -> str:
        blocks = [f"{p.label}\n{p.answer}\n\n{table_text(p)}" for p in self.problems]
        return "\n\n".join([*blocks, *(f"Left out: {line}" for line in self.left_out)])


def compare(*folders: str | os.PathLike[str], metric: str | None = None) -> Comparison:
    """Compare the runs in or below `folders`, by `metric` or by the score that suits them."""
    roots = [Path(folder) for folder in folders]
    problems, left_out = gather(roots)
    sweeps = []
    for path in (path for root in roots for path in sorted(root.rglob(SWEEP_FILE))):
        try:
            stored = json.loads(path.read_bytes())
            sweeps.append({key: stored[key] for key in ("metric", "trials", "importance", "best")})
        except (OSError, ValueError, KeyError, TypeError):
            left_out.append(f"{path} is not a readable sweep")
    if not problems and not sweeps:
        raise BadInputError(
            left_out[0] if left_out else f"there is no run in {' or '.join(map(str, roots))}"
        )
    compared = [_problem(label, methods, metric) for label, methods in problems.items()]
    return Comparison(compared, left_out, sweeps)


def _problem(label: str, groups: Methods, metric: str | None) -> Problem:
    summaries = [run.summary for runs in groups.values() for run in runs if run.is_complete]
    known = {k for summary in summaries for k, v in summary.items() if isinstance(v, float)}
    if metric and summaries and metric not in known:
        raise BadInputError(f"these runs have no {metric}; they have {', '.join(sorted(known))}")
    is_personal = any(summary.get("has_own_models") for summary in summaries)
    names = [
        *dict.fromkeys(s["metric"] for s in summaries if s.get("metric")),
        "accuracy",
        "rmse",
    ]
    fitting = [f"personal_{name}" for name in names] * is_personal
    fitting += ["distance", *(f"test_{name}" for name in names)]
    chosen = metric or next((key for key in fitting if key in known), "test_accuracy")

    alone = {
        label: runs
        for label, runs in groups.items()
        if runs[0].settings["strategy.name"] == "local"
    }
    methods = [_method(name, runs, chosen, _baseline(runs, alone)) for name, runs in groups.items()]
    is_lower_better = is_error(chosen) or any(_is_error_in(s, chosen) for s in summaries)
    sign = 1 if is_lower_better else -1
    # A method that failed on some seeds is flattered by the mean of the rest.
    methods.sort(
        key=lambda m: (
            chosen not in m.scores,
            _has_failed(m),
            sign * m.scores[chosen].mean if chosen in m.scores else 0,
        )
    )
    by_seed = {method.label: _values(method.runs, chosen) for method in methods}
    problem = Problem(label, chosen, is_lower_better, methods, paired_tests(by_seed))
    return replace(problem, answer=answer(problem))


def _is_error_in(summary: Mapping[str, Any], key: str) -> bool:
    if "worst" in key:  # of the run's metric, which format 1 does not name
        return "personal_rmse" in summary or summary.get("metric") in summary.get(
            "lower_is_better", ()
        )
    return any(key.endswith(f"_{name}") for name in summary.get("lower_is_better", ()))


def _has_failed(method: Method) -> bool:
    return any(run["status"] == "failed" for run in method.unfinished)


def _baseline(runs: Sequence[Found], alone: Methods) -> Sequence[Found]:
    """Of several `local` methods, the one whose settings are most like those of `runs`."""
    if runs[0].settings["strategy.name"] == "local":
        return []
    own = runs[0].settings
    return max(
        alone.values(),
        key=lambda a: sum(own.get(k) == v for k, v in a[0].settings.items()),
        default=[],
    )


def _method(label: str, runs: list[Found], metric: str, alone: Sequence[Found]) -> Method:
    done = [run for run in runs if run.is_complete]
    values = {key: list(_values(done, key).values()) for key in dict.fromkeys([metric, *SCORES])}
    others = {run.seed: run.summary for run in alone if run.is_complete}
    worse = [_worse(run.summary, others[run.seed]) for run in done if run.seed in others]
    return Method(
        label,
        [run.seed for run in done],
        [
            {
                "seed": run.seed,
                "status": run.summary.get("status", "unfinished"),
                "reason": run.summary.get("reason"),
            }
            for run in runs
            if not run.is_complete
        ],
        all(run.summary.get("has_global_model", True) for run in runs),
        {key: estimate(scores) for key, scores in values.items() if scores},
        {key: statistics.fmean(run.summary[key] for run in done) for key in COSTS if done},
        statistics.fmean(counts) if (counts := [n for n in worse if n is not None]) else None,
        runs,
    )


def _values(runs: Sequence[Found], key: str) -> dict[int, float]:
    return {
        r.seed: r.summary[key] for r in runs if r.is_complete and r.summary.get(key) is not None
    }


def _worse(summary: Mapping[str, Any], alone: Mapping[str, Any]) -> int | None:
    own, theirs = (each.get("personal_by_client") or {} for each in (summary, alone))
    sign, shared = (
        -1 if _is_error_in(summary, "personal_worst_tenth") else 1,
        own.keys() & theirs.keys(),
    )
    return sum(sign * own[client] < sign * theirs[client] for client in shared) if shared else None
