"""A comparison's table as text and as CSV."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence

from task.cells import aligned, as_text
from undrift.report.findings import Method, Problem
from undrift.report.units import Unit
from undrift.statistics.intervals import Estimate


def table(problem: Problem) -> list[list[str]]:
    """Return a header and a row for each method. Scores are mean ± sd over seeds."""
    metric, methods = problem.metric, problem.methods
    keys = dict.fromkeys([metric, *(key for method in methods for key in method.scores)])
    rows = [_row(problem, method, [*keys]) for method in methods]
    constant = {
        problem.unit(key).heading: _cell(problem.unit(key), score)
        for key, score in problem.constant.items()
        if key in keys
    }
    if constant:
        rows.append({"method": "(a constant)"} | constant)
    header = [name for name in rows[0] if any(row.get(name, "-") != "-" for row in rows)]
    return [header, *([row.get(name, "-") for name in header] for row in rows)]


def _row(problem: Problem, method: Method, keys: Sequence[str]) -> dict[str, str]:
    first, main, costs = problem.methods[0], method.scores.get(problem.metric), method.costs
    scores = [(problem.unit(key).heading, _score(problem, method, key)) for key in keys]
    test, worse = problem.test(first, method), method.worse_than_local
    return {
        "method": method.label,
        "completed": f"{len(method.seeds)}/{len(method.runs)}",
        **dict(scores[:1]),
        "95% interval": "-"
        if not main or main.sd is None
        else problem.unit().interval(main.low, main.high),
        "p vs first": f"{test.p_corrected:.2g}"
        if test
        else "-"
        if method is first
        else "not tested",
        **dict(scores[1:]),
        "worse than local": "-" if worse is None else f"{worse:.1f}",
        **{
            f"MB {way}": f"{costs[f'bytes_{way}'] / 1e6:,.2f}" if costs else "-"
            for way in ("up", "down")
        },
        "seconds": f"{costs['seconds']:.1f}" if costs else "-",
    }


def _score(problem: Problem, method: Method, key: str) -> str:
    if key in method.scores:
        return _cell(problem.unit(key), method.scores[key])
    return "-" if method.has_global_model or not key.startswith(("test", "dist")) else "no model"


def _cell(unit: Unit, score: Estimate) -> str:
    return unit.number(score.mean) + ("" if score.sd is None else f" ± {unit.number(score.sd)}")


def unfinished(problem: Problem) -> list[str]:
    return [
        f"{method.label}, seed {run['seed']}: {run['status']}"
        + (f" ({run['reason']})" if run["reason"] else "")
        for method in problem.methods
        for run in method.unfinished
    ]


def table_text(problem: Problem) -> str:
    lines = [aligned(table(problem))]
    return "\n".join([*lines, *(textwrap.shorten(line, 200) for line in unfinished(problem))])


def table_csv(problems: Sequence[Problem], baseline: str | None) -> str:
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
            row |= {"worse_than_local": method.worse_than_local} | method.costs
            for name, other in (
                ("first", problem.methods[0]),
                ("baseline", problem.named(baseline)),
            ):
                test = problem.test(method, other) if other else None
                row[f"p_vs_{name}"] = test and test.p
                row[f"p_corrected_vs_{name}"] = test and test.p_corrected
            rows.append(row | {f"constant_{k}": v.mean for k, v in problem.constant.items()})
    return as_csv(rows)


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    writer = csv.DictWriter(
        text := io.StringIO(), list(dict.fromkeys(k for r in rows for k in r)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
