"""The page's plots: what is missing where, how far each site is from the rest, and each column."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from task.data.profile import Variable
from task.files import as_json
from undrift.report import drawing
from undrift.report.drawing import MOST_CLIENTS, Figure, PlotMenu, as_label
from undrift.studies.describe.description import Description, counts_of
from undrift.studies.describe.table1 import shown_categories

MOST_COLUMNS = 150
TOTAL = "Total"
_WHISKERS = (1, -2)
"""The 5th and 95th percentiles, among a variable's quantiles."""


def maps(description: Description) -> list[PlotMenu]:
    names, sites = (
        [*description.total.variables][:MOST_COLUMNS],
        [*description.sites][:MOST_CLIENTS],
    )
    titles = [description.total.variables[name].title for name in names]
    rows = [description.total.rows, *(description.sites[site].rows for site in sites)]
    missing = [
        [
            100 * v.missing / (n or math.nan)
            for v, n in zip(_variables(description, name), rows, strict=True)
        ]
        for name in names
    ]
    found = []
    if np.any(missing):
        found += drawing.plot_menu(
            "What is missing where",
            "The percentage of each site's rows with no value. Grey is withheld.",
            {(): _map(missing, titles, [TOTAL, *sites], (0, 100), ["#fff", "#f6c9a3", "#a43d00"])},
        )
    if len(sites) > 1 and names:
        gaps = [[description.differences[name][site] for site in sites] for name in names]
        found += drawing.plot_menu(
            "How far each site is from the others",
            "The standardised difference: the gap to all other sites, in standard deviations. "
            "Under 0.1 is slight. For categories it has no sign. Grey is not known.",
            {
                (): _map(
                    np.clip(gaps, -99, 99).tolist(),
                    titles,
                    sites,
                    (-1, 1),
                    ["#0072b2", "#fff", "#d55e00"],
                )
            },
        )
    return found


def distributions(description: Description) -> list[PlotMenu]:
    labels, figures = [TOTAL, *description.sites][: MOST_CLIENTS + 1], {}
    for name, total in [*description.total.variables.items()][:MOST_COLUMNS]:
        variables = _variables(description, name)
        draw = _bars if total.counts is not None else _shares if total.is_binary else _boxes
        figures[total.title,] = as_json(draw(variables, labels))
    return drawing.plot_menu(
        "Each column by site",
        "A box spans the quartiles, with a line at the median and a diamond at the mean. Whiskers "
        "reach the 5th and 95th percentiles, at sites that are large enough to tell them. Bars are "
        "shares of the rows that have a value, without the withheld ones.",
        figures,
    )


def _variables(description: Description, name: str) -> list[Variable]:
    own = [*description.column(name).values()][:MOST_CLIENTS]
    return [description.total.variables[name], *own]


def _map(
    values: Sequence[Sequence[float]],
    columns: Sequence[str],
    sites: Sequence[str],
    limits: tuple[float, float],
    colours: Sequence[str],
) -> Figure:
    """The longer of the two lists runs down the page."""
    cells, down, across = np.array(values), columns, sites
    if len(sites) > len(columns):
        cells, down, across = cells.T, sites, columns
    trace: dict[str, Any] = {"type": "heatmap", "z": cells.round(2), "xgap": 1, "ygap": 1}
    trace |= {"zmin": limits[0], "zmax": limits[1], "colorbar": {"thickness": 10}}
    trace["colorscale"] = [*zip((0, 0.5 if limits[0] else 0.15, 1), colours, strict=True)]
    trace["text"] = [[f"{as_label(a, 60)}, {as_label(b, 60)}" for b in across] for a in down]
    trace |= {"hovertemplate": "%{text}: %{z}<extra></extra>", "hoverongaps": False}
    if len(across) <= 10:
        trace["texttemplate"] = "%{z:.2f}" if limits[0] else "%{z:.3~r}"
    ticks = {"tickvals": [*range(len(across))], "ticktext": [as_label(a, 40) for a in across]}
    is_flat = sum(map(len, across)) <= 36 and len(across) <= 8
    plain = {"showgrid": False, "zeroline": False, "ticks": ""}
    figure = drawing.by_row(
        [trace], "", down, xaxis=ticks | plain | {"side": "top", "tickangle": 0 if is_flat else -60}
    )
    figure["layout"]["yaxis"] |= plain
    figure["layout"]["plot_bgcolor"] = "#c9ced6"
    return as_json(figure)


def _boxes(variables: Sequence[Variable], labels: Sequence[str]) -> Figure:
    boxed = {n: v for n, v in enumerate(variables) if not np.isnan(v.quartiles).any()}
    low, median, high = np.array([v.quartiles for v in boxed.values()]).reshape(-1, 3).T
    ends = np.array([v.quantiles[[*_WHISKERS]] for v in boxed.values()]).reshape(-1, 2).T
    parts = {"q1": low, "median": median, "q3": high}
    parts |= {"lowerfence": np.fmin(ends[0], low), "upperfence": np.fmax(ends[1], high)}
    box: dict[str, Any] = {"type": "box", "orientation": "h", "y": [*boxed], "hoverinfo": "skip"}
    box |= {"line": {"color": drawing.colour(0), "width": 1.5}}
    means: dict[str, Any] = {
        "x": drawing.short(variable.mean for variable in variables),
        "y": [*range(len(variables))],
        "mode": "markers",
        "marker": {"symbol": "diamond", "size": 7, "color": drawing.colour(1)},
        "hovertext": [f"mean {v.mean:.4g}, SD {v.sd:.3g}" for v in variables],
        "hoverinfo": "text",
    }
    traces = [box | {part: drawing.short(values) for part, values in parts.items()}, means]
    return drawing.by_row(traces, variables[0].title, labels, xaxis={"zeroline": False})


def _shares(variables: Sequence[Variable], labels: Sequence[str]) -> Figure:
    ones = [variable.mean if variable.is_binary else math.nan for variable in variables]
    return _stacked({"1": ones, "0": [1 - share for share in ones]}, variables[0].title, labels)


def _bars(variables: Sequence[Variable], labels: Sequence[str]) -> Figure:
    shares = {
        name: [
            counts_of(v).get(name, 0) / (v.among.get(name, v.filled) or math.nan) for v in variables
        ]
        for name in shown_categories(variables)
    }
    return _stacked(shares, variables[0].title, labels)


def _stacked(shares: Mapping[str, Sequence[float]], title: str, labels: Sequence[str]) -> Figure:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": as_label(name, drawing.LEGEND_CHARACTERS),
            "x": drawing.short(values, 100),
            "marker": {"color": drawing.colour(number), "line": {"color": "#fff", "width": 1}},
            "hovertemplate": "%{x:.1f}%",
        }
        for number, (name, values) in enumerate(shares.items())
    ]
    figure = drawing.by_row(traces, f"{title} (%)", labels, barmode="stack")
    legend = {"orientation": "v", "traceorder": "normal"}
    figure["layout"] |= {"showlegend": True, "legend": legend}
    return figure
