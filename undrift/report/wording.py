"""A comparison in words, and its table as text, CSV and LaTeX."""

from __future__ import annotations

import csv
import io
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from undrift.cells import as_text
from undrift.report.statistics import LEVEL, Estimate, PairedTest

if TYPE_CHECKING:
    from undrift.report.comparison import Method, Problem

NAMED = 3
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
}


def is_error(metric: str) -> bool:
    return metric.endswith(("rmse", "mae", "loss", "distance", "epsilon", "seconds"))


def title(key: str) -> str:
    return key.replace("_", " ").replace("f1", "F1").replace("rmse", "RMSE")


def answer(problem: Problem) -> str:
    metric = problem.metric
    scored = [method for method in problem.methods if metric in method.scores]
    troubled = [method for method in problem.methods if method.unfinished]
    trouble = "".join(
        f" {method.label} did not complete on {len(method.unfinished)} of {len(method.runs)} seeds."
        for method in troubled[:NAMED]
    ) + f" Nor did {len(troubled) - NAMED} others." * (len(troubled) > NAMED)
    if not scored:
        return f"No run has a {title(metric)} to compare.{trouble}"
    best, *rest = scored
    score = f"{title(metric)} {_amount(metric, best.scores[metric].mean)}"
    return _verdict(problem, best, rest, score) + trouble


def _verdict(problem: Problem, best: Method, rest: Sequence[Method], score: str) -> str:
    metric, seeds = problem.metric, _seeds(len(best.seeds))
    if not rest:
        return f"{best.label} has {score} over {seeds}, and nothing to be compared with."
    tests = {test.second: test for test in problem.tests if test.first == best.label}
    if not tests:
        return (
            f"{best.label} scored best, with {score}, but no other method shares two seeds with "
            "it, and one seed cannot tell them apart."
        )
    sign = -1 if problem.is_lower_better else 1
    leads = {k: sign * t.difference.mean for k, t in tests.items() if t.p_corrected < LEVEL}
    beaten = [method for method in rest if leads.get(method.label, 0) > 0]
    ahead = [method for method in rest if leads.get(method.label, 0) < 0]
    tied = [method for method in rest if method.label not in leads]

    def scored(methods: Sequence[Method]) -> str:
        return _listed([f"{m.label} ({_amount(metric, m.scores[metric].mean)})" for m in methods])

    if ahead:
        return f"{best.label} has {score}, and loses to {scored(ahead)} on the seeds in common."
    lead = f" It leads {_lead(problem, best, beaten[0], tests)}." if beaten else ""
    if not tied:
        return f"{best.label} is best, with {score}.{lead}"
    return f"These {seeds} cannot tell {best.label} ({score}) apart from {scored(tied)}.{lead}"


def _lead(problem: Problem, best: Method, other: Method, tests: dict[str, PairedTest]) -> str:
    metric, test, sign = problem.metric, tests[other.label], -1 if problem.is_lower_better else 1
    gap = test.difference
    low, high = sorted(sign * (bound or 0) for bound in (gap.low, gap.high))
    mean, low_text, high_text = (
        f"{100 * v:.1f}" if _is_share(metric) else f"{v:.3g}" for v in (sign * gap.mean, low, high)
    )
    traffic = [method.costs["bytes_up"] + method.costs["bytes_down"] for method in (best, other)]
    seconds = [method.costs["seconds"] for method in (best, other)]
    return (
        f"{other.label} by {mean}{' points' * _is_share(metric)} (95% interval {low_text} to "
        f"{high_text}, p = {test.p_corrected:.2g}, {_seeds(gap.count)}), for "
        f"{_ratio(*traffic)} bytes and {_ratio(*seconds)} time"
    )


def _is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "f1"))


def _amount(metric: str, value: float) -> str:
    return f"{value:.1%}" if _is_share(metric) else f"{value:.3g}"


def _ratio(first: float, second: float) -> str:
    ratio = first / second if second else 1
    if 0.95 < ratio < 1.05:
        return "about the same"
    return f"{ratio:,.0f} times the" if ratio >= 10 else f"{ratio:.2g} times the"


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    names = (
        names if len(names) <= NAMED else [*names[: NAMED - 1], f"{len(names) - NAMED + 1} others"]
    )
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def table(problem: Problem) -> list[list[str]]:
    """Return a header and a row for each method. Scores are mean ± sd over seeds."""
    metric, methods = problem.metric, problem.methods
    others = [k for k in dict.fromkeys(k for m in methods for k in m.scores) if k != metric]
    has_baseline = any(method.worse_than_local is not None for method in methods)
    against = {test.second: test for test in problem.tests if test.first == methods[0].label}
    rows = [
        ["method", "completed", title(metric), "95% interval", "p vs first", *map(title, others)]
    ]
    rows[0] += ["worse than local"] * has_baseline + ["MB up", "MB down", "seconds"]
    for method in methods:
        main, costs = method.scores.get(metric), method.costs
        row = [method.label, f"{len(method.seeds)}/{len(method.runs)}", _cell(method, metric)]
        row.append(_interval(metric, main) if main and main.sd is not None else "-")
        row.append(f"{against[method.label].p_corrected:.2g}" if method.label in against else "-")
        row += [_cell(method, key) for key in others]
        row += [
            "-" if method.worse_than_local is None else f"{method.worse_than_local:.1f}"
        ] * has_baseline
        row += [f"{costs[key] / 1e6:,.2f}" if costs else "-" for key in ("bytes_up", "bytes_down")]
        rows.append([*row, f"{costs['seconds']:.1f}" if costs else "-"])
    return rows


def _number(key: str, value: float | None) -> str:
    return format(value, ".2e" if key == "distance" else ".4g" if is_error(key) else ".3f")


def _interval(key: str, score: Estimate) -> str:
    low, high = score.low or 0, score.high or 0
    if _is_share(key):
        low, high = max(low, 0), min(high, 1)
    return f"{_number(key, low)} to {_number(key, high)}"


def _cell(method: Method, key: str) -> str:
    if (score := method.scores.get(key)) is None:
        return (
            "-" if method.has_global_model or not key.startswith(("test", "dist")) else "no model"
        )
    return _number(key, score.mean) + ("" if score.sd is None else f" ± {_number(key, score.sd)}")


def unfinished(problem: Problem) -> list[str]:
    return [
        f"{method.label}, seed {run['seed']}: {run['status']}"
        + f" ({run['reason']})" * bool(run["reason"])
        for method in problem.methods
        for run in method.unfinished
    ]


def table_text(problem: Problem) -> str:
    rows = table(problem)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    ]
    return "\n".join([*lines, *(textwrap.shorten(line, 200) for line in unfinished(problem))])


def table_csv(problems: Sequence[Problem]) -> str:
    """One row for each method, with plain numbers."""
    rows = []
    for problem in problems:
        for method in problem.methods:
            row: dict[str, object] = {
                "problem": as_text(problem.label),
                "method": as_text(method.label),
            }
            row |= {"completed": len(method.seeds), "runs": len(method.runs)}
            for key, score in method.scores.items():
                row |= {
                    key: score.mean,
                    f"{key}_sd": score.sd,
                    f"{key}_low": score.low,
                    f"{key}_high": score.high,
                }
            rows.append(row | {"worse_than_local": method.worse_than_local} | method.costs)
    writer = csv.DictWriter(
        text := io.StringIO(), list(dict.fromkeys(k for r in rows for k in r)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def table_latex(problems: Sequence[Problem]) -> str:
    lines = []
    for problem in problems:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table(problem))
        columns = "l" + "r" * (len(table(problem)[0]) - 1)
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{_latex(problem.label)}}}"]
        lines += [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
        ]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _latex(text: str) -> str:
    return re.sub(r"[\\~^±<>|[&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), text)
