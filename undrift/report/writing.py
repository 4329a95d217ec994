"""`undrift report`: write a comparison's files."""

import base64
import dataclasses
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from conf.errors import BadInputError
from task.files import write_atomically, write_json
from undrift.report import tables, wording
from undrift.report.comparison import Comparison
from undrift.report.findings import Problem
from undrift.report.plots import History, problem_plots
from undrift.report.sweep_plots import sweep_plots

FORMAT_VERSION = 1


def write_report(comparison: Comparison, folder: Path, target: float | None = None) -> Path:
    problems = comparison.problems
    exports = {
        "comparison.csv": tables.table_csv(problems),
        "comparison.tex": tables.table_latex(problems),
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("undrift"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("report.html").render(
        name=folder.resolve().name,
        comparison=comparison,
        tables=tables,
        wording=wording,
        plots=[problem_plots(problem, target) for problem in problems],
        sweep_plots=[sweep_plots(sweep) for sweep in comparison.sweeps],
        exports={name: base64.b64encode(text.encode()).decode() for name, text in exports.items()},
        plotly=get_plotlyjs(),
    )
    described = {
        "format_version": FORMAT_VERSION,
        "answer": comparison.answer,
        "problems": [_described(problem) for problem in problems],
        "left_out": comparison.left_out,
        "sweeps": comparison.sweeps,
    }
    try:
        write_json(folder / "comparison.json", described)
        for name, text in {**exports, "report.html": page}.items():
            write_atomically(folder / name, text.encode(errors="replace"))
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / "report.html"


def _described(problem: Problem) -> dict[str, object]:
    methods = [
        dataclasses.asdict(dataclasses.replace(method, runs=[]))
        | {"runs": [str(run.path) for run in method.runs]}
        for method in problem.methods
    ]
    return {
        "label": problem.label,
        "settings": problem.methods[0].runs[0].part(of_problem=True),
        "metric": problem.metric,
        "answer": problem.answer,
        "methods": methods,
        "tests": [dataclasses.asdict(test) for test in problem.tests],
    }


def write_curves(comparison: Comparison, path: Path) -> None:
    """Draw the learning curves as a picture, for where a page will not do."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for problem in comparison.problems:
        prefix = f"{problem.label}: " * (len(comparison.problems) > 1)
        for method in problem.methods:
            curve = History(method).curve(problem.metric)
            if rounds := curve["rounds"]:
                label = (prefix + method.label).replace("$", r"\$")
                axes.plot(rounds, curve["mean"], marker=".", label=label)
                bounds = (
                    [m + sign * sd for m, sd in zip(curve["mean"], curve["sd"], strict=True)]
                    for sign in (-1, 1)
                )
                axes.fill_between(rounds, *bounds, alpha=0.15)  # type: ignore[arg-type]
    if axes.lines:
        metric = comparison.problems[0].metric
        axes.set(xlabel="round", ylabel=f"{wording.title(metric)} (mean ± sd over seeds)")
        axes.set_yscale("log" if metric == "distance" else "linear")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=130)
