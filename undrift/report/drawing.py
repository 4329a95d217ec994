"""The kinds of Plotly figure that the page has. A menu shows one of its figures at a time."""

import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from undrift.report.units import Unit, title

Figure = dict[str, Any]
Figures = Mapping[Any, Figure]
"""By a tuple of the choices in the menus."""
PlotMenu = dict[str, Any]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4c9b", "#555555")
GREY = "#7a838f"
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")
LEGEND_CHARACTERS, TICK_CHARACTERS, MOST_CLIENTS = 32, 20, 200
CURVES = {
    "roc": (
        "ROC curve",
        "The share of events found against the share of other rows flagged, as the threshold "
        "moves. AUROC is the area below it, and the diagonal is guessing.",
    ),
    "calibration": (
        "Calibration",
        "How often a prediction held against the probability that it stated, in ten bins. "
        "On the diagonal, the probabilities can be taken at their word.",
    ),
}


def as_label(text: object, width: int = TICK_CHARACTERS) -> str:
    """Plotly reads tags in labels, and never wraps them."""
    lines = textwrap.wrap(str(text), width, drop_whitespace=False, break_on_hyphens=False)
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def plot_menu(name: str, note: str, figures: Figures) -> list[PlotMenu]:
    """Return it in a list, which is empty if there is nothing to show."""
    choices, drawn = [*map(list, figures)], [*figures.values()]
    return [{"title": name, "note": note, "choices": choices, "figures": drawn}] if figures else []


def figure(traces: Sequence[Mapping[str, Any]], x: str, y: str, **layout: Any) -> Figure:
    for axis, name in (("xaxis", x), ("yaxis", y)):
        titled = {"title": {"text": as_label(name, 36), "font": {"size": 13}}, "automargin": True}
        layout[axis] = titled | layout.get(axis, {})
    return {"data": traces, "layout": layout}


def by_row(
    traces: Sequence[Mapping[str, Any]], x: str, labels: Sequence[str], **layout: Any
) -> Figure:
    """A figure with a row for each label, whose traces give y as the row's number."""
    texts = [*map(as_label, labels)]
    lines = max(text.count("<br>") for text in texts) + 1
    ticks = {"tickvals": [*range(len(texts))], "ticktext": texts, "zeroline": False}
    axis = ticks | {"range": [len(texts) - 0.5, -0.5], "fixedrange": True}
    height = 110 + len(texts) * (16 * lines + (16 if len(texts) <= 12 else 2))
    return figure(traces, x, "", yaxis=axis, height=height, showlegend=False, **layout)


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def short(values: Iterable[float], factor: float = 1) -> list[float]:
    return [float(f"{value * factor:.5g}") for value in values]


def line(number: int, name: str, x: Sequence[float], y: Sequence[float]) -> dict[str, Any]:
    """Dashes and open markers differ by method, so that none hides another that it lies on."""
    symbol = f"{SYMBOLS[number % len(SYMBOLS)]}-open"
    return {
        "name": as_label(name, LEGEND_CHARACTERS),
        "legendgroup": name,
        "x": short(x),
        "y": short(y),
        "mode": "lines+markers",
        "cliponaxis": False,
        "line": {"color": colour(number), "dash": DASHES[number % len(DASHES)]},
        "marker": {"symbol": symbol, "size": 7 + 2 * (number % 4), "maxdisplayed": 10},
    }


def learning_lines(
    number: int, name: str, x: Sequence[float], y: Sequence[float], ending: str
) -> list[dict[str, Any]]:
    """A last point that has `ending` words gets a star, and those words in the legend."""
    if not ending:
        return [line(number, name, x, y)]
    star = line(number, f"{name}, {ending}", x[-1:], y[-1:])
    star |= {"legendgroup": name, "mode": "markers"}
    star["marker"] = {"symbol": "star-open", "size": 12 + 3 * (number % 4), "line": {"width": 2}}
    star["marker"]["color"] = colour(number)
    return [line(number, name, x, y), star] if len(x) > 1 else [star]


def guide(x: Sequence[float], y: Sequence[float], **more: Any) -> dict[str, Any]:
    style = {"line": {"color": GREY, "width": 1, "dash": "dot"}, "layer": "below"}
    return {"type": "line", "x0": x[0], "x1": x[1], "y0": y[0], "y1": y[1]} | style | more


def gains(rows: Mapping[str, Mapping[str, Any]], unit: Unit, x: str, margin: float = 0) -> Figure:
    """Plot each row's `gain` between its `low` and `high`, coloured if that excludes zero."""
    traces, shown = [], dict(list(rows.items())[:MOST_CLIENTS])
    for place, row in enumerate(shown.values()):
        if (gain := row["gain"]) is None:
            continue
        is_bounded = unit.is_bounded(row["low"], row["high"])
        low, high = (row["low"], row["high"]) if is_bounded else (gain, gain)
        shade = GREY if low == high else COLOURS[0] if low > 0 else COLOURS[1] if high < 0 else GREY
        ends = {
            "array": short([high - gain], unit.factor),
            "arrayminus": short([gain - low], unit.factor),
        }
        traces.append(
            {
                "x": short([gain], unit.factor),
                "y": [place],
                "mode": "markers+text",
                "text": "" if is_bounded else "unbounded",
                "textposition": "top center",
                "textfont": {"size": 10, "color": GREY},
                "cliponaxis": False,
                "marker": {"color": shade, "size": 9},
                "error_x": ends | {"color": shade, "width": 3},
                "hovertext": f"{unit.number(gain, '+')} ({unit.interval(row['low'], row['high'])})",
                "hoverinfo": "text",
            }
        )
    whole, reach = {"yref": "paper"}, margin * unit.factor
    band = {"type": "rect", "fillcolor": "#e8ebef", "line": {"width": 0}}
    shapes = [guide([-reach, reach], [0, 1], **whole, **band), guide([0, 0], [0, 1], **whole)]
    return by_row(traces, f"{x} (points)" if unit.is_share else x, [*shown], shapes=shapes)


def against_epsilon(
    points: Mapping[str, Sequence[tuple[float, float]]],
    levels: Mapping[str, float],
    unit: Unit,
    styles: tuple[Sequence[int], Sequence[int]],
) -> list[PlotMenu]:
    """Plot private methods' (ε, score) as lines, and the others' scores as levels, in `styles`."""
    if not (spent := [epsilon for each in points.values() for epsilon, _ in each]):
        return []
    traces = [
        line(number, name, [e for e, _ in each], short((s for _, s in each), unit.factor))
        for number, name, each in zip(styles[0], points, map(sorted, points.values()), strict=True)
    ]
    ends = [min(spent) / 1.5, max(spent) * 1.5]
    traces += [
        line(number, f"{name}, no privacy", ends, [unit.factor * score] * 2) | {"mode": "lines"}
        for number, (name, score) in zip(styles[1], levels.items(), strict=True)
    ]
    return plot_menu(
        "What privacy costs",
        "ε bounds what a run can reveal, and smaller is more private. A level line is a method "
        "that ran without privacy.",
        {(): figure(traces, "ε", unit.heading, xaxis={"type": "log"}, showlegend=True)},
    )


def objective_curves(
    curves: Mapping[str, Mapping[str, Mapping[str, Any]]], order: Sequence[str], note: str
) -> list[PlotMenu]:
    """`curves` are by menu choice, method and kind. A kind's first two columns are plotted."""
    found = []
    kinds = {kind for methods in curves.values() for each in methods.values() for kind in each}
    for kind in [*(k for k in CURVES if k in kinds), *sorted(kinds - CURVES.keys())]:
        figures, factor = {}, 100 if kind in CURVES else 1
        for choice, methods in curves.items():
            drawn = {
                name: each[kind] for name, each in methods.items() if len(each.get(kind, ())) > 1
            }
            traces = [
                line(order.index(name), name, *(short(c, factor) for c in [*columns.values()][:2]))
                for name, columns in drawn.items()
            ]
            if traces:
                x, y, *_ = (
                    f"{title(c)} (%)" if kind in CURVES else title(c)
                    for c in next(iter(drawn.values()))
                )
                shapes = [guide([0, 100], [0, 100])] if kind in CURVES else []
                figures[choice,] = figure(traces, x, y, shapes=shapes, showlegend=True)
        name, meaning = CURVES.get(kind, (title(kind), ""))
        found += plot_menu(name, f"{meaning} {note}".strip(), figures)
    return found
