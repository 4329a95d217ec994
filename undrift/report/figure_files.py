"""Figures as files, for where a page will not do."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from undrift.report.choice_plots import gain_rows
from undrift.report.decision import Choice
from undrift.report.drawing import COLOURS, GREY, colour
from undrift.report.findings import Problem, short_settings
from undrift.report.history import History
from undrift.report.units import Unit, title

FORMATS = ("png", "pdf", "svg")
WIDTH, PANEL_HEIGHT, ROW_HEIGHT, COLUMNS = 7.0, 2.3, 0.2, 3
MOST_PANELS, MOST_ROWS = 36, 40
MARKERS, DASHES = "osD^Xv*", ("-", "--", ":", "-.", (0, (8, 3)))
# Type 42 fonts, since publishers refuse Type 3.
_STYLE: Any = {
    "font.size": 8.5,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


@matplotlib.rc_context(_STYLE)
def curves(problems: Sequence[Problem]) -> dict[str, bytes]:
    """Draw the learning curves, with a panel for each setting and one legend below."""
    names = [*dict.fromkeys(method.name for problem in problems for method in problem.methods)]
    panels = [*zip(short_settings(problems)[1], problems, strict=True)][:MOST_PANELS]
    columns = 2 if len(panels) == 4 else min(COLUMNS, len(panels))
    rows, lines = math.ceil(len(panels) / columns), {}
    longest = min(40, max(map(len, names)))
    in_legend = max(1, min(len(names), 100 // (longest + 10)))
    height = rows * PANEL_HEIGHT + (columns == 1) + ROW_HEIGHT * math.ceil(len(names) / in_legend)
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    is_alike = len({problem.metric for problem in problems}) == 1
    first = None
    for place, (heading, problem) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, place + 1, sharey=first if is_alike else None)
        first = first or axes
        for method in problem.methods:
            if (curve := History(method).curve(problem.metric))["rounds"]:
                lines[method.name] = _curve(axes, curve, names.index(method.name))
        axes.set_title(textwrap.fill(heading, 90 // columns), fontsize="medium")
        axes.set(xlabel="round", yscale="log" if problem.metric == "distance" else "linear")
        axes.set_ylabel("" if is_alike and place % columns else title(problem.metric))
        axes.grid(alpha=0.3)
    if not lines:
        return {}
    labels = [textwrap.fill(name, 40) for name in lines]
    figure.legend(
        lines.values(), labels, loc="outside lower center", ncols=in_legend, frameon=False
    )
    return _files(figure, "curves")


def _curve(axes: Axes, curve: Mapping[str, list[float]], number: int) -> Any:
    rounds, mean, sd = (np.array(curve[name]) for name in ("rounds", "mean", "sd"))
    axes.fill_between(rounds, mean - sd, mean + sd, color=colour(number), alpha=0.12, linewidth=0)
    return axes.plot(
        rounds,
        mean,
        color=colour(number),
        linestyle=DASHES[number % len(DASHES)],
        marker=MARKERS[number % len(MARKERS)],
        markersize=4 + number % 4,
        markerfacecolor="none",
        markevery=max(1, len(rounds) // 8),
    )[0]


@matplotlib.rc_context(_STYLE)
def gains(choice: Choice) -> dict[str, bytes]:
    unit, winner = Unit(choice["metric"]), choice["winner"]["name"]
    panels = {
        f"What {winner} gains over": gain_rows(choice),
        "What each site gains over training alone": choice["sites"]
        if choice["has_real_sites"]
        else {},
    }
    panels = {name: dict(list(rows.items())[:MOST_ROWS]) for name, rows in panels.items() if rows}
    if not panels:
        return {}
    height = 1.2 + ROW_HEIGHT * max(6, *map(len, panels.values()))
    figure, margin = (
        Figure(figsize=(WIDTH, height), layout="constrained"),
        choice["margin"] * unit.factor,
    )
    for place, (name, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), place + 1)
        axes.axvspan(-margin, margin, color="#e8ebef")
        axes.axvline(0, color=GREY, linewidth=0.8)
        for y, row in enumerate(rows.values()):
            gain, low, high = (unit.factor * np.float64(row[k]) for k in ("gain", "low", "high"))
            shade = COLOURS[0] if low > 0 else COLOURS[1] if high < 0 else GREY
            axes.plot([low, high], [y, y], "-", [gain], [y], "o", color=shade, markersize=4)
        axes.set_yticks(range(len(rows)), [textwrap.fill(label, 24) for label in rows])
        axes.set(ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(textwrap.fill(name, 80 // len(panels)), fontsize="medium")
        points = " (points)" if unit.is_share else ""
        axes.set_xlabel(f"gain in {title(unit.key)}{points}, 95% interval")
    return _files(figure, "gains")


def _files(figure: Figure, stem: str) -> dict[str, bytes]:
    files = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks a letter of some label
        for kind in FORMATS:
            figure.savefig(content := io.BytesIO(), format=kind, dpi=130)
            figure.set_layout_engine("none")  # which is most of the work, and is done now
            files[f"{stem}.{kind}"] = content.getvalue()
    return files
