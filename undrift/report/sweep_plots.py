"""A sweep's plots. Each is of one strategy, and settings that change the problem are kept apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from plotly.colors import sample_colorscale

from undrift.report.commands import overrides_of
from undrift.report.drawing import Figure, PlotMenu, as_label, by_row, colour, figure, plot_menu
from undrift.report.findings import Problem
from undrift.report.units import Unit, title

Sweep = Mapping[str, Any]


def _ranked(sweep: Sweep) -> list[Mapping[str, Any]]:
    """Each problem's strategies, best first."""
    sign = 1 if sweep["is_lower_better"] else -1
    return sorted(sweep["best"], key=lambda best: (best["problem"], sign * best["value"]))


def winners(sweep: Sweep, problems: Sequence[Problem]) -> list[tuple[str, str]]:
    """Return words and a command for each problem: by the fresh seeds, or else by validation."""
    unit, found = Unit(sweep["metric"]), {}
    firsts = [overrides_of(problem.methods[0].runs[0].config) for problem in problems]
    for best in _ranked(sweep):
        where = f" on {best['problem']}" if best["problem"] else ""
        if any(_is_run_of(best, first) for first in firsts):
            words = f"The tuned settings of {best['strategy']}, which scored best{where}:"
            found[best["problem"]] = words, best["command"]
        score = f"{title(unit.key)} {unit.amount(best['value'])}"
        words = f"{best['strategy']} had the best trial{where}, with {score}. That is not tested."
        found.setdefault(best["problem"], (words, best["command"]))
    return [*found.values()]


def _is_run_of(best: Mapping[str, Any], run: Mapping[str, Any]) -> bool:
    given = best["overrides"]
    return best["strategy"] == run["strategy"] and all(run.get(k, v) == v for k, v in given.items())


def best_table(sweep: Sweep) -> list[list[str]]:
    unit = Unit(sweep["metric"])
    rows = [
        [f"{best['strategy']} {best['problem']}", unit.number(best["value"]), best["command"]]
        for best in _ranked(sweep)
    ]
    return [["strategy", unit.heading, "best command"], *rows]


def sweep_plots(sweep: Sweep) -> list[PlotMenu]:
    studies = defaultdict(list, {(b["strategy"], b["problem"]): [] for b in _ranked(sweep)})
    for trial in sweep["trials"]:
        if trial["value"] is not None:
            studies[trial["strategy"], trial["problem"]].append(trial)
    lines = {
        (strategy, problem or "the one problem"): _parallel(trials, sweep)
        for (strategy, problem), trials in studies.items()
    }
    bar = {"type": "bar", "orientation": "h", "marker": {"color": colour(0)}, "hoverinfo": "x"}
    bars = {
        (strategy,): by_row(
            [bar | {"x": [100 * v for v in shares.values()]}], "importance (%)", [*shares]
        )
        for strategy, shares in sweep["importance"].items()
    }
    return [
        *plot_menu("Trials", "A line is one trial, through its settings to its score.", lines),
        *plot_menu(
            "What mattered", "Each setting's share of the variation in the trials' scores.", bars
        ),
    ]


def _parallel(trials: Sequence[Mapping[str, Any]], sweep: Sweep) -> Figure:
    """Drawn as plain lines, since Plotly's own parallel coordinates need WebGL."""
    unit, is_lower_better = Unit(sweep["metric"]), sweep["is_lower_better"]
    rows = [trial["settings"] | {unit.heading: unit.factor * trial["value"]} for trial in trials]
    keys = list(dict.fromkeys([*(key for t in trials for key in t["settings"]), unit.heading]))
    levels = {
        key: sorted({_level(row.get(key)) for row in rows}, key=lambda v: (isinstance(v, str), v))
        for key in keys
    }

    def height(key: str, level: Any) -> float:
        return (levels[key].index(level) + 0.5) / len(levels[key])

    traces = []
    for row in sorted(rows, key=lambda row: row[unit.heading], reverse=is_lower_better):
        heights = [height(key, _level(row.get(key))) for key in keys]
        [shade] = sample_colorscale(
            "Blues", 0.25 + 0.75 * (1 - heights[-1] if is_lower_better else heights[-1])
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
