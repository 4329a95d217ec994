"""Compare the runs below a folder, as comparison.json records it."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conf import formats
from conf.errors import BadInputError
from task.documents import read_document
from undrift.report import choice_files, decision
from undrift.report.choice_plots import choice_plots, decision_plots
from undrift.report.findings import Method, Problem
from undrift.report.gathering import (
    CHOICE_FILE,
    COSTS,
    SWEEP_FILE,
    Methods,
    ReportedRun,
    gather,
)
from undrift.report.naming import short_names
from undrift.report.sweep_plots import best_table, sweep_plots
from undrift.report.tables import table_text
from undrift.report.units import Unit, is_error
from undrift.report.wording import answer, next_command
from undrift.statistics.gains import Gain, RowVariance, mean_gain, paired_tests
from undrift.statistics.intervals import Estimate, estimate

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
OVERLAP = 1 / 4
"""A run's test rows over its other rows, where the seed divides them."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` finds. Printing it gives the answer and the tables."""

    problems: list[Problem]
    """Each problem that the runs were to learn, with its `methods`, best first."""
    left_out: list[str]
    """A line for each folder that could not be compared, with the reason."""
    sweeps: list[dict[str, Any]]
    """The trials and best settings of each sweep."""
    choices: list[dict[str, Any]] = field(default_factory=list)
    """The contents of each choice.json."""

    @property
    def answer(self) -> str:
        """The verdict in words."""
        is_one = len(self.problems) == 1
        answers = [p.answer if is_one else f"{p.label}: {p.answer}" for p in self.problems]
        return "\n".join([*(" ".join(choice["answer"]) for choice in self.choices), *answers])

    def __str__(self) -> str:
        blocks = [*map(decision.as_text, self.choices)]
        for problem in self.problems:
            blocks.append(f"{problem.label}\n{problem.answer}\n\n{table_text(problem)}")
            if problem.next_command and (line := f"Next: {problem.next_command}") not in blocks:
                blocks.append(line)
        return "\n\n".join([*blocks, *(f"Left out: {line}" for line in self.left_out)])


def compare(*folders: str | os.PathLike[str], metric: str | None = None) -> Comparison:
    """Compare the runs in or below `folders`, by `metric` or by the score that suits them."""
    roots = [Path(folder) for folder in folders]
    problems, left_out = gather(roots)
    sweeps = _stored(roots, SWEEP_FILE, formats.SWEEP, _sweep, left_out)
    choices = _stored(roots, CHOICE_FILE, formats.CHOICE, _choice, left_out)
    if not (problems or sweeps or choices):
        raise BadInputError(
            left_out[0] if left_out else f"there is no run in {' or '.join(map(str, roots))}"
        )
    if metric and choices and not problems:
        raise BadInputError("a choice has only the metric that it was made by; choose again")
    compared = [_problem(label, methods, metric) for label, methods in problems.items()]
    legend = [*dict.fromkeys(method.name for problem in compared for method in problem.methods)]
    compared = [replace(problem, legend=legend) for problem in compared]
    return Comparison(compared, left_out, sweeps, choices)


def _stored(
    roots: Sequence[Path],
    name: str,
    newest: int,
    read: Callable[[Any], dict[str, Any]],
    left_out: list[str],
) -> list[dict[str, Any]]:
    """`read` also draws what the page will, so that damage shows here."""
    found = []
    for path in (path for root in roots for path in sorted(root.rglob(name))):
        try:
            found.append(read(read_document(path, newest)))
        except BadInputError as error:
            left_out.append(str(error))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            left_out.append(f"{path} is not a readable {path.stem}")
    return found


def _sweep(stored: Any) -> dict[str, Any]:
    sweep = {key: stored[key] for key in ("metric", "trials", "importance", "best")}
    # Format 1 does not say, and has only metrics that ship.
    sweep["is_lower_better"] = stored.get("is_lower_better", is_error(sweep["metric"]))
    sweep_plots(sweep), best_table(sweep)
    return sweep


def _choice(stored: Any) -> dict[str, Any]:
    decision.as_text(stored), decision_plots(stored), choice_plots(stored), {**stored["left_out"]}
    choice_files.exports(stored)
    return stored | {"answer": [*map(str, stored["answer"])]}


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
    fitting = [f"personal_{name}" for name in names] if is_personal else []
    fitting += ["distance", *(f"test_{name}" for name in names)]
    chosen = metric or next((key for key in fitting if key in known), "test_accuracy")

    alone = {
        label: runs
        for label, runs in groups.items()
        if runs[0].settings["strategy.name"] == "local"
    }
    run_metric = next(
        (name for name in names if known & {f"test_{name}", f"personal_{name}"}), names[0]
    )
    unit, short = Unit(chosen, run_metric), short_names(groups)
    methods = [
        _method(each, short[each], runs, unit, _baseline(runs, alone))
        for each, runs in groups.items()
    ]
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
    problem = replace(problem, run_metric=run_metric, constant=_constant(methods, unit))
    return replace(problem, answer=answer(problem), next_command=next_command(problem))


def _constant(methods: Sequence[Method], unit: Unit) -> dict[str, Estimate]:
    runs = [run for method in methods for run in method.runs if run.is_complete]
    by_seed = {run.seed: scores for run in runs if (scores := run.summary.get("constant"))}
    keys = dict.fromkeys(key for method in methods for key in method.scores)
    values = {key: [each[key] for each in by_seed.values() if key in each] for key in keys}
    return {
        key: _estimate(scores, replace(unit, key=key)) for key, scores in values.items() if scores
    }


def _estimate(values: Sequence[float], unit: Unit) -> Estimate:
    least = 0 if unit.is_share or (is_error(unit.key) and min(values) >= 0) else -math.inf
    return estimate(values, least, 1 if unit.is_share else math.inf)


def _is_error_in(summary: Mapping[str, Any], key: str) -> bool:
    if "worst" in key:  # of the run's metric, which format 1 does not name
        return "personal_rmse" in summary or summary.get("metric") in summary.get(
            "lower_is_better", ()
        )
    return any(key.endswith(f"_{name}") for name in summary.get("lower_is_better", ()))


def _has_failed(method: Method) -> bool:
    return any(run["status"] == "failed" for run in method.unfinished)


def _baseline(runs: Sequence[ReportedRun], alone: Methods) -> Sequence[ReportedRun]:
    """Of several `local` methods, the one whose settings are most like those of `runs`."""
    if runs[0].settings["strategy.name"] == "local":
        return []
    own = runs[0].settings
    return max(
        alone.values(),
        key=lambda a: sum(own.get(k) == v for k, v in a[0].settings.items()),
        default=[],
    )


def _method(
    label: str, name: str, runs: list[ReportedRun], unit: Unit, alone: Sequence[ReportedRun]
) -> Method:
    done = [run for run in runs if run.is_complete]
    keys = dict.fromkeys([unit.key, f"test_{unit.run_metric}", *SCORES])
    values = {key: list(_values(done, key).values()) for key in keys}
    others = {run.seed: run.summary for run in alone if run.is_complete}
    gains = {r.seed: g for r in done if (g := _client_gains(r.summary, others.get(r.seed, {})))}
    worse = [sum(gain < 0 for gain in each.values()) for each in gains.values()]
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
        {key: _estimate(each, replace(unit, key=key)) for key, each in values.items() if each},
        {key: statistics.fmean(run.summary[key] for run in done) for key in COSTS if done},
        statistics.fmean(worse) if worse else None,
        runs,
        name,
        _site_gains(done, others, Unit(f"test_{unit.run_metric}")),
        gains,
    )


def _site_gains(
    runs: Sequence[ReportedRun], alone: Mapping[int, Mapping[str, Any]], unit: Unit
) -> dict[str, Gain]:
    gains, limit = defaultdict(list), 1 if unit.is_share else math.inf
    for run in (run for run in runs if run.participants.names and run.seed in alone):
        sign, theirs = (
            -1 if _is_error_in(run.summary, unit.key) else 1,
            alone[run.seed].get("sites") or {},
        )
        for site, own in (run.summary.get("sites") or {}).items():
            if unit.key in own and unit.key in theirs.get(site, ()):
                gains[site].append(sign * (own[unit.key] - theirs[site][unit.key]))
    rows = RowVariance(overlap=OVERLAP)
    return {site: mean_gain(each, rows, limit=limit) for site, each in gains.items()}


def _values(runs: Sequence[ReportedRun], key: str) -> dict[int, float]:
    scores = {run.seed: run.summary.get(key) for run in runs if run.is_complete}
    return {seed: score for seed, score in scores.items() if isinstance(score, int | float)}


def _client_gains(summary: Mapping[str, Any], alone: Mapping[str, Any]) -> dict[str, float]:
    own, theirs = (each.get("personal_by_client") or {} for each in (summary, alone))
    sign = -1 if _is_error_in(summary, "personal_worst_tenth") else 1
    return {client: sign * (own[client] - theirs[client]) for client in own if client in theirs}
