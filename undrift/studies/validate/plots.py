"""A validation's forest plots and calibration curves."""

from collections.abc import Sequence
from typing import Any

from undrift.report.drawing import (
    COLOURS,
    MOST_CLIENTS,
    Figure,
    PlotMenu,
    by_row,
    figure,
    guide,
    line,
    plot_menu,
    short,
)
from undrift.studies.validate import wording
from undrift.studies.validate.results import Document

MOST_CURVES = 8
"""In one plot."""


def plots(document: Document) -> list[PlotMenu]:
    names = dict.fromkeys([wording.lead(document), *document["scores"]])
    note = "Each bar is a 95% interval."
    if wording.has_summary(document):
        note += " The last is the range in which a new site's true score should lie."
    forests = {(wording.called(name),): _forest(document, name) for name in names}
    shown = {choice: forest for choice, forest in forests.items() if forest["data"]}
    return plot_menu("Scores", note, shown if wording.has_summary(document) else {}) + _curves(
        document
    )


def _forest(document: Document, name: str) -> Figure:
    rows = [(site, own, "") for site, own in document["sites"].items()][:MOST_CLIENTS]
    rows += [
        (wording.AVERAGE, overall := document["overall"], ""),
        (wording.NEW_SITE, overall, "_new"),
    ]
    rows = [row for row in rows if not row[2] or overall[f"{name}_new_low"] is not None]
    traces, factor = [], wording.factor(document, name)
    for place, (_, own, kind) in enumerate(rows):
        if (value := own[name]) is None:
            continue
        low, high = (own[f"{name}{kind}_{end}"] for end in ("low", "high"))
        shade, symbol = (COLOURS[1], "diamond") if own is overall else (COLOURS[0], "circle")
        trace: dict[str, Any] = {"x": short([value], factor), "y": [place], "mode": "markers"}
        trace |= {"marker": {"color": shade, "symbol": symbol, "size": 1 if kind else 9}}
        text = (
            wording.span(document, name, own, kind) if kind else wording.cell(document, name, own)
        )
        if None not in (low, high):
            ends = {
                "array": short([high - value], factor),
                "arrayminus": short([value - low], factor),
            }
            trace["error_x"] = ends | {"color": shade, "width": 3}
        traces.append(trace | {"hovertext": text, "hoverinfo": "text"})
    shapes = [guide([1, 1], [0, 1], yref="paper")] if name in wording.CALIBRATION[2:] else []
    return by_row(traces, wording.heading(document, name), [row[0] for row in rows], shapes=shapes)


def _curves(document: Document) -> list[PlotMenu]:
    sites = [name for name, own in document["sites"].items() if "calibration" in own][:MOST_CLIENTS]
    choices = {(name,): [name] for name in sites}
    if 1 < len(sites) <= MOST_CURVES:
        choices = {("(every site)",): sites} | choices
    return plot_menu(
        "Calibration",
        f"For {document['outcome']}: the rows are sorted by the model's prediction, and cut into "
        "up to ten groups. On the diagonal, a group's prediction came true.",
        {choice: _curve(document, shown, sites) for choice, shown in choices.items()},
    )


def _curve(document: Document, shown: Sequence[str], sites: Sequence[str]) -> Figure:
    traces, factor = [], wording.factor(document, "observed")
    for name in shown:
        curve = document["sites"][name]["calibration"]
        x, y = (short(curve[key], factor) for key in ("expected", "observed"))
        traces.append(line(sites.index(name), name, x, y))
    values = [value for trace in traces for value in trace["x"] + trace["y"]]
    ends, axes = (
        [min(values), max(values)],
        (wording.heading(document, k) for k in ("expected", "observed")),
    )
    return figure(traces, *axes, shapes=[guide(ends, ends)], showlegend=len(shown) > 1)
