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
from matplotlib.lines import Line2D

from undrift.report.choice_plots import gain_rows
from undrift.report.decision import Choice
from undrift.report.drawing import COLOURS, GREY, colour
from undrift.report.findings import Problem, short_settings
from undrift.report.history import History, ending
from undrift.report.units import Unit, title

FORMATS = ("png", "pdf", "svg")
WIDTH, PANEL_HEIGHT, ROW_HEIGHT, COLUMNS = 7.0, 2.3, 0.2, 3
MOST_PANELS, MOST_ROWS = 36, 40
MARKERS, DASHES = "osD^Xv*", ("-", "--", ":", "-.", (0, (8, 3)))
_ASIDE: Any = {"color": GREY, "fontsize": "x-small", "horizontalalignment": "center"}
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
    names = problems[0].legend
    panels = [*zip(short_settings(problems)[1], problems, strict=True)][:MOST_PANELS]
    columns = 2 if len(panels) == 4 else min(COLUMNS, len(panels))
    rows, lines = math.ceil(len(panels) / columns), {}
    longest = min(40, max(map(len, names)))
    in_legend = max(1, min(len(names), 100 // (longest + 10)))
    height = rows * PANEL_HEIGHT + (columns == 1) + ROW_HEIGHT * math.ceil(len(names) / in_legend)
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    is_alike = len({problem.metric for problem in problems}) == 1
    first, stars = None, {}
    for place, (heading, problem) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, place + 1, sharey=first if is_alike else None)
        first = first or axes
        for method in problem.methods:
            style = problem.style(method)
            if (curve := History(method, style).curve(problem.metric))["rounds"]:
                lines[method.name] = _curve(axes, curve, style, problem.unit().factor)
                if words := ending(curve["rounds"]):
                    star = problem.unit().factor * curve["mean"][-1]
                    axes.plot(curve["rounds"][-1], star, "*", color=colour(style), markersize=10)
                    stars[words] = Line2D([], [], color=GREY, marker="*", linestyle="")
        axes.set_title(textwrap.fill(heading, 90 // columns), fontsize="medium")
        axes.set(xlabel="round", yscale="log" if problem.metric == "distance" else "linear")
        axes.set_ylabel("" if is_alike and place % columns else problem.unit().heading)
        axes.grid(alpha=0.3)
    if not lines:
        return {}
    lines |= stars
    labels = [textwrap.fill(name, 40) for name in lines]
    figure.legend(
        lines.values(), labels, loc="outside lower center", ncols=in_legend, frameon=False
    )
    return _files(figure, "curves")


def _curve(axes: Axes, curve: Mapping[str, list[float]], number: int, factor: int) -> Any:
    rounds, (mean, sd) = curve["rounds"], (factor * np.array(curve[n]) for n in ("mean", "sd"))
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
        f"What {winner} gains over the others": gain_rows(choice),
        "What each site gains over training alone": choice["sites"]
        if choice["has_real_sites"]
        else {},
    }
    panels = {name: dict(list(rows.items())[:MOST_ROWS]) for name, rows in panels.items() if rows}
    if not panels:
        return {}
    heights = [0.9 + 1.5 * ROW_HEIGHT * len(rows) for rows in panels.values()]
    figure, margin = (
        Figure(figsize=(WIDTH, sum(heights)), layout="constrained"),
        choice["margin"] * unit.factor,
    )
    places = figure.add_gridspec(len(panels), height_ratios=[h - 0.7 for h in heights])
    for place, (name, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(places[place])
        axes.axvspan(-margin, margin, color="#e8ebef")
        axes.axvline(0, color=GREY, linewidth=0.8)
        for y, row in enumerate(rows.values()):
            gain, low, high = (unit.factor * np.float64(row[k]) for k in ("gain", "low", "high"))
            if row["gain"] is not None and not unit.is_bounded(row["low"], row["high"]):
                low = high = np.float64("nan")
                axes.annotate("unbounded", (gain, y), (0, 4), textcoords="offset points", **_ASIDE)
            shade = COLOURS[0] if low > 0 else COLOURS[1] if high < 0 else GREY
            axes.plot([low, high], [y, y], "-", [gain], [y], "o", color=shade, markersize=4)
        axes.set_yticks(range(len(rows)), [textwrap.fill(label, 24) for label in rows])
        axes.set(ylim=(len(rows) - 0.5, -0.7))
        axes.margins(x=0.1)
        axes.set_title(textwrap.fill(name, 60), fontsize="medium")
        points = " (points)" if unit.is_share else ""
        axes.set_xlabel(f"gain in {title(unit.key)}{points}, 95% interval")
    return _files(figure, "gains")


def _files(figure: Figure, stem: str) -> dict[str, bytes]:
    files = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks a letter of some label
        for kind in FORMATS:
            figure.savefig(content := io.BytesIO(), format=kind, dpi=130, bbox_inches="tight")
            figure.set_layout_engine("none")  # which is most of the work, and is done now
            files[f"{stem}.{kind}"] = content.getvalue()
    return files
