"""Write the page that `report` and `choose` share, and the files beside it."""

import dataclasses
from pathlib import Path

from conf import formats
from conf.errors import BadInputError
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
from undrift.report.page import write_page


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
    described = {
        "format_version": formats.COMPARISON,
        "answer": comparison.answer,
        "problems": [_described(problem) for problem in problems],
        "left_out": comparison.left_out,
        "sweeps": comparison.sweeps,
    }
    modules = (choice_files, choice_plots, decision, plots, sweep_plots, tables, units)
    return write_page(
        folder,
        "report.html",
        downloads=texts | {name: file for name, file in figures.items() if name.endswith(".pdf")},
        files=figures,
        documents={"comparison.json": described} if has_runs else {},
        comparison=comparison,
        settings=short_settings(problems)[1],
        target=target,
        **{module.__name__.rpartition(".")[2]: module for module in modules},
    )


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
