"""A sweep's plots. Each is of one strategy, and settings that change the problem are kept apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from plotly.colors import sample_colorscale

from undrift.report.plots import COLOURS, Chooser, Figure, as_label, choosers, figure
from undrift.report.wording import is_error, title


def sweep_plots(sweep: Mapping[str, Any]) -> list[Chooser]:
    studies = defaultdict(list)
    for trial in sweep["trials"]:
        if trial["value"] is not None:
            studies[trial["strategy"], trial["problem"] or "the one problem"].append(trial)
    bars = {
        (strategy,): figure(
            [
                {
                    "type": "bar",
                    "orientation": "h",
                    "x": [*shares.values()],
                    "y": [*map(as_label, shares)],
                    "marker": {"color": COLOURS[0]},
                }
            ],
            "importance",
            "",
            yaxis={"autorange": "reversed"},
        )
        for strategy, shares in sweep["importance"].items()
    }
    lines = {names: _parallel(trials, sweep["metric"]) for names, trials in studies.items()}
    return choosers({"Trials": lines, "What mattered": bars})


def _parallel(trials: Sequence[Mapping[str, Any]], metric: str) -> Figure:
    """Drawn as plain lines, since Plotly's own parallel coordinates need WebGL."""
    rows = [trial["settings"] | {title(metric): trial["value"]} for trial in trials]
    keys = list(dict.fromkeys([*(key for t in trials for key in t["settings"]), title(metric)]))
    levels = {
        key: sorted({_level(row.get(key)) for row in rows}, key=lambda v: (isinstance(v, str), v))
        for key in keys
    }

    def height(key: str, level: Any) -> float:
        return (levels[key].index(level) + 0.5) / len(levels[key])

    traces = []
    for row in sorted(rows, key=lambda row: row[title(metric)], reverse=is_error(metric)):
        heights = [height(key, _level(row.get(key))) for key in keys]
        [shade] = sample_colorscale(
            "Blues", 0.25 + 0.75 * (1 - heights[-1] if is_error(metric) else heights[-1])
        )
        texts = [as_label(_level(row.get(key))) for key in keys]
        traces.append(
            {
                "x": [*map(as_label, keys)],
                "y": heights,
                "text": texts,
                "hoverinfo": "x+text",
                "line": {"color": shade},
            }
        )
    marks = [
        {
            "x": place,
            "y": height(key, level),
            "text": as_label(level),
            "showarrow": False,
            "bgcolor": "#ffffffcc",
            "font": {"size": 10},
        }
        for place, key in enumerate(keys)
        for level in levels[key][:: -max(1, len(levels[key]) // 8)]
    ]
    axis = {"showticklabels": False, "showgrid": False, "zeroline": False}
    return figure(
        traces,
        "",
        "values in order; darker is better",
        xaxis={"type": "category"},
        yaxis=axis,
        annotations=marks,
        showlegend=False,
    )


def _level(value: Any) -> float | str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(f"{value:.3g}") if is_number else str(value)
