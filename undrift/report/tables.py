"""A comparison's table as text, CSV and LaTeX."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence

from server_app.observers.console import aligned
from task.cells import as_text
from undrift.report.findings import Method, Problem
from undrift.report.statistics import Estimate
from undrift.report.wording import is_error, is_share, title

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
    if is_share(key):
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
    lines = [aligned(table(problem))]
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
