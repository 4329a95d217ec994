"""A regression's forest plots and survival curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from undrift.report.drawing import (
    COLOURS,
    GREY,
    MOST_CLIENTS,
    Figure,
    PlotMenu,
    by_row,
    colour,
    figure,
    guide,
    line,
    plot_menu,
    short,
)
from undrift.studies.regress.fitting import INTERCEPT
from undrift.studies.regress.wording import MEASURES, Summary, effect, label, measured

MOST_TERMS, MOST_CURVES, MOST_BANDS = 100, 40, 4
NORMAL = 1.959964

Estimate = tuple[str, Mapping[str, Any], str]
"""Its label, its coefficient with `low` and `high`, and its colour."""


def forest(summary: Summary, estimates: Sequence[Estimate]) -> Figure:
    traces, is_ratio = [], summary["family"] != "linear"
    reached = [float(is_ratio)]
    for place, (_, row, shade) in enumerate(estimates):
        value, *ends = (measured(summary, row[name]) for name in ("coefficient", "low", "high"))
        common = {"hovertext": effect(summary, row), "hoverinfo": "text"}
        if np.isfinite(ends).all():
            traces.append(
                common
                | {"x": short(ends), "y": [place] * 2, "mode": "lines", "line": {"color": shade}}
            )
        marker = {"color": shade, "size": 9, "symbol": "square"}
        traces.append(
            common | {"x": short([value]), "y": [place], "mode": "markers", "marker": marker}
        )
        reached += [end for end in ends if np.isfinite(end)]
    none, ends = [float(is_ratio)] * 2, [min(reached), max(reached)]
    # Plotly leaves room around markers, and not around lines.
    traces.append({"x": ends, "y": [0, 0], "mode": "markers", "opacity": 0, "hoverinfo": "skip"})
    axis = {
        "type": "log" if is_ratio else "linear",
        "minorloglabels": "complete",
        "zeroline": False,
    }
    names, shapes = (
        [name for name, _, _ in estimates],
        [guide(none, [0, 1], yref="paper", line={"width": 1.5, "dash": "dot"}, layer="above")],
    )
    return by_row(traces, MEASURES[summary["family"]], names, xaxis=axis, shapes=shapes)


def _drawn(summary: Summary) -> list[Mapping[str, Any]]:
    hidden = {INTERCEPT, *summary["curve_terms"]}
    rows = [
        r
        for r in summary["coefficients"]
        if r["term"] not in hidden and r["coefficient"] is not None
    ]
    return [row for row in rows if np.isfinite(measured(summary, row["coefficient"]))][:MOST_TERMS]


def effect_plots(summary: Summary) -> list[PlotMenu]:
    estimates = [(label(summary, row), row, COLOURS[0]) for row in _drawn(summary)]
    note = "Each bar is a 95% confidence interval. The dotted line is no effect."
    return plot_menu("Forest plot", note, {(): forest(summary, estimates)} if estimates else {})


def site_plots(summary: Summary) -> list[PlotMenu]:
    figures, each = {}, {label(summary, facts): facts for facts in summary["agreement"]}
    for row in _drawn(summary):
        if not (facts := each.get(label(summary, row))) or not facts["sites"]:
            continue
        estimates: list[Estimate] = []
        for name, own in [*facts["sites"].items()][:MOST_CLIENTS]:
            value, reach = own["coefficient"], NORMAL * own["std_error"]
            estimates.append((name, own | {"low": value - reach, "high": value + reach}, GREY))
        estimates.append(("all sites, one model", row, COLOURS[0]))
        if "random_effects" in facts:
            estimates.append(("random effects", facts["random_effects"], COLOURS[1]))
        figures[label(summary, row),] = forest(summary, estimates)
    note = (
        "A site is absent if too few of its patients stand behind the term, or it has no estimate."
    )
    return plot_menu("Each site's own estimate", note, figures)


def survival_plot(name: str, curves: Mapping[str, Mapping[str, Any]]) -> list[PlotMenu]:
    traces = []
    for number, (group, curve) in enumerate([*curves.items()][:MOST_CURVES]):
        times = curve["times"]
        if len(curves) <= MOST_BANDS:
            band: dict[str, Any] = {
                "x": short([*times, *times[::-1]]),
                "y": short([*curve["low"], *curve["high"][::-1]], 100),
            }
            band |= {"fill": "toself", "fillcolor": f"{colour(number)}26", "mode": "none"}
            traces.append(band | {"legendgroup": group, "showlegend": False, "hoverinfo": "skip"})
        traces.append(line(number, group, times, short(curve["survival"], 100)))
    drawn = figure(traces, "time", "free of the event (%)", showlegend=True)
    note = "Straight lines join the estimates at the times that may be told."
    note += " A band is a 95% confidence interval." if len(curves) <= MOST_BANDS else ""
    return plot_menu(name, note, {(): drawn} if traces else {})
