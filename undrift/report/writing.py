"""Write the page that `report` and `choose` share, and the files beside it."""

import base64
import dataclasses
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from conf import formats
from conf.errors import BadInputError
from task.files import as_json, write_atomically, write_json
from undrift.report import (
    choice_files,
    choice_plots,
    decision,
    figure_files,
    plots,
    sweep_plots,
    tables,
    units,
)
from undrift.report.comparison import Comparison
from undrift.report.findings import Problem, short_settings
from undrift.report.latex import table_latex


def write_report(
    comparison: Comparison, folder: Path, target: float | None = None, baseline: str | None = None
) -> Path:
    problems, baseline = comparison.problems, _baseline(comparison, baseline)
    has_runs, texts, figures = bool(problems or comparison.sweeps), {}, dict[str, bytes]()
    if has_runs:
        texts["comparison.csv"] = tables.table_csv(problems, baseline)
        texts["comparison.tex"] = table_latex(problems, baseline)
        figures |= figure_files.curves(problems) if problems else {}
    if len(comparison.choices) == 1:
        texts |= choice_files.exports(*comparison.choices)
        figures |= figure_files.gains(*comparison.choices)
    files = {name: text.encode(errors="replace") for name, text in texts.items()} | figures
    # Within the page, so that the links work wherever it is sent.
    downloads = {
        name: base64.b64encode(content).decode()
        for name, content in files.items()
        if name in texts or name.endswith(".pdf")
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("undrift"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    modules = (choice_files, choice_plots, decision, plots, sweep_plots, tables, units)
    page = templates.get_template("report.html").render(
        {module.__name__.rpartition(".")[2]: module for module in modules},
        name=folder.resolve().name,
        comparison=comparison,
        settings=short_settings(problems)[1],
        target=target,
        downloads=downloads,
        plotly=get_plotlyjs(),
    )
    described = {
        "format_version": formats.COMPARISON,
        "answer": comparison.answer,
        "problems": [_described(problem) for problem in problems],
        "left_out": comparison.left_out,
        "sweeps": comparison.sweeps,
    }
    files["report.html"] = page.encode(errors="replace")
    try:
        if has_runs:
            write_json(folder / "comparison.json", as_json(described))
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / "report.html"


def _baseline(comparison: Comparison, given: str | None) -> str | None:
    methods = [method for problem in comparison.problems for method in problem.methods]
    names = {m.label: m.name for m in methods} | {m.name: m.name for m in methods}
    if given and given not in names:
        known = ", ".join(map(repr, dict.fromkeys(names.values()))) or "none"
        raise BadInputError(f"--baseline {given} is not a method here; there are {known}")
    return names.get(given or "fedavg")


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
        "next_command": problem.next_command,
        "methods": methods,
        "tests": [dataclasses.asdict(test) for test in problem.tests],
        "constant": {key: dataclasses.asdict(score) for key, score in problem.constant.items()},
    }
