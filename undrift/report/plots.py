"""The report's plots, as Plotly figures. A chooser holds figures of which one shows at a time."""

import html
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from server_app.nodes.roster import Roster
from server_app.storage.run_folder import RunFolder
from undrift.report.findings import Method, Problem
from undrift.report.wording import title

Figure = dict[str, Any]
Chooser = dict[str, Any]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4c9b", "#555555")
DASHES = ("solid", "dash", "dot")
CURVES = ("distance", "accuracy", "f1", "rmse", "loss", "worst_tenth", "epsilon")
AXES = {"rounds": "round", "bytes": "MB sent, both ways", "time": "seconds"}
MOST_POINTS, MOST_CLIENTS = 300, 200
NEAR = 0.05
"""The default target lies within this share of the best final score."""


def as_label(text: object) -> str:
    """Plotly reads tags in labels."""
    return html.escape(str(text), quote=False)


class History:
    """A method's rounds, averaged over its completed runs, or over the rest if it has none."""

    def __init__(self, method: Method) -> None:
        runs = [run for run in method.runs if run.is_complete] or method.runs
        self.label, self.seed, self.roster = method.label, runs[0].seed, runs[0].roster
        self.records = [RunFolder(run.path).metrics() for run in runs]
        for records in self.records:
            sent = seconds = 0.0
            for record in records:
                sent += (record["bytes_up"] + record["bytes_down"]) / 1e6
                seconds += record["seconds"]
                record |= {"rounds": record["round"], "bytes": sent, "time": seconds}

    def curve(self, key: str, most: int | None = MOST_POINTS) -> dict[str, list[float]]:
        """Return the mean, its deviation, and each of `AXES`, in the rounds that every run has."""
        by_round = defaultdict(list)
        for record in itertools.chain(*self.records):
            if isinstance(record.get(key), float):
                by_round[record["round"]].append(record)
        whole = [group for _, group in sorted(by_round.items()) if len(group) == len(self.records)]
        whole = whole[:: -max(1, len(whole) // most)][::-1] if most else whole
        curve = {
            n: [statistics.fmean(r[k] for r in group) for group in whole]
            for n, k in (("mean", key), *((a, a) for a in AXES))
        }
        return curve | {"sd": [float(np.std([r[key] for r in g], ddof=len(g) > 1)) for g in whole]}


def problem_plots(problem: Problem, target: float | None) -> list[Chooser]:
    histories = [History(method) for method in problem.methods]
    records = (record for history in histories for run in history.records for record in run)
    keys = {key for record in records for key in record if isinstance(record[key], float)}
    scores = sorted(
        (key for key in keys if key.endswith(CURVES) or key == problem.metric),
        key=lambda k: (k != problem.metric, not k.startswith("test"), k),
    )
    plots: dict[str, Mapping[Any, Figure]] = {
        "Learning": {
            (title(key), f"by {axis}"): _curves(histories, key, axis)
            for key in scores
            for axis in AXES
        },
        "Rounds to a target": dict(_to_target(problem, histories, target)),
        "Each client's own score": dict(_per_client(problem)),
        "Drift between clients' updates": {
            (title(key),): _curves(histories, key, "rounds")
            for key in sorted(keys)
            if "drift" in key
        },
        "The split": {
            (f"seed {run.seed}",): _label_map(run.roster) for run in problem.methods[0].runs[:3]
        },
        "Reliability": dict(_by_client(histories, "reliability")),
        "Clusters": dict(_by_client(histories, "clusters")),
    }
    return choosers(plots)


def choosers(plots: Mapping[str, Mapping[Any, Figure]]) -> list[Chooser]:
    return [
        {"title": name, "choices": list(map(list, figures)), "figures": list(figures.values())}
        for name, figures in plots.items()
        if figures
    ]


def figure(traces: Sequence[Mapping[str, Any]], x: str, y: str, **layout: Any) -> Figure:
    for axis, name in (("xaxis", x), ("yaxis", y)):
        layout[axis] = {"title": {"text": as_label(name)}, "automargin": True} | layout.get(
            axis, {}
        )
    return {"data": traces, "layout": layout}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _curves(histories: Sequence[History], key: str, axis: str) -> Figure:
    traces: list[dict[str, Any]] = []
    for number, history in enumerate(histories):
        curve, shared = history.curve(key), {"legendgroup": number, "name": as_label(history.label)}
        if not curve["mean"]:
            continue
        x, mean, sd = (np.array(curve[name]) for name in (axis, "mean", "sd"))
        if sd.any() and key != "distance":
            band = {"x": _short([*x, *x[::-1]]), "y": _short([*(mean + sd), *(mean - sd)[::-1]])}
            band_style = {"fill": "toself", "fillcolor": f"{colour(number)}22", "mode": "none"}
            traces.append(shared | band | band_style | {"showlegend": False, "hoverinfo": "skip"})
        line = {"color": colour(number), "dash": DASHES[number // len(COLOURS) % len(DASHES)]}
        mode = "lines" if len(x) > 10 else "lines+markers"
        traces.append(shared | {"x": _short(x), "y": _short(mean), "mode": mode, "line": line})
    scale = {"type": "log" if key == "distance" else "linear"}
    return figure(traces, AXES[axis], f"{title(key)}, mean ± sd", yaxis=scale, showlegend=True)


def _short(values: Any) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _to_target(
    problem: Problem, histories: Sequence[History], target: float | None
) -> Iterator[tuple[tuple[str], Figure]]:
    metric, sign = problem.metric, -1 if problem.is_lower_better else 1
    if metric not in problem.methods[0].scores:
        return
    goal = problem.methods[0].scores[metric].mean * (1 - sign * NEAR) if target is None else target
    # Clients' own models are scored more rarely, which must not make them look slower.
    scored = [
        set(curve) for history in histories if (curve := history.curve(metric, None)["rounds"])
    ]
    common = set.intersection(*scored) if scored else set()
    rounds, notes = [], []
    for history in histories:
        firsts = [
            next(
                (
                    r["round"]
                    for r in records
                    if r["round"] in common and metric in r and sign * r[metric] >= sign * goal
                ),
                None,
            )
            for records in history.records
        ]
        reached = list(filter(None, firsts))
        rounds.append(statistics.fmean(reached) if reached else 0)
        notes.append(f"{len(reached)} of {len(firsts)} seeds")
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": rounds,
        "y": [as_label(history.label) for history in histories],
        "text": notes,
        "textposition": ["inside" if count else "outside" for count in rounds],
        "marker": {"color": [colour(number) for number in range(len(histories))]},
    }
    name = f"{title(metric)} {goal:.3g}"
    yield (
        (name,),
        figure([bars], "rounds", "", yaxis={"autorange": "reversed", "type": "category"}),
    )


def _per_client(problem: Problem) -> Iterator[tuple[tuple[str], Figure]]:
    boxes = []
    for number, method in enumerate(problem.methods):
        own = [(run.seed, run.summary.get("personal_by_client") or {}) for run in method.runs]
        who = method.runs[0].roster.who
        points = {f"{who(int(c))}, seed {seed}": v for seed, each in own for c, v in each.items()}
        if points:
            is_few = len(points) <= 5 * MOST_CLIENTS
            box = {"type": "box", "name": as_label(method.label), "x": _short(points.values())}
            dots = {"boxpoints": "all" if is_few else False, "pointpos": 0, "jitter": 0.6}
            hover = {"text": list(map(as_label, points))} if is_few else {}
            boxes.append(box | dots | hover | {"marker": {"color": colour(number), "size": 4}})
    if boxes:
        first = problem.methods[0].runs[0].summary
        name = title(first.get("metric") or ("rmse" if "personal_rmse" in first else "accuracy"))
        axis = {"autorange": "reversed", "type": "category"}
        yield (
            ("all seeds",),
            figure(boxes, f"{name} on its own test data", "", yaxis=axis, showlegend=False),
        )


def _label_map(roster: Roster) -> Figure:
    counts = np.array(roster.label_counts)[:MOST_CLIENTS, :MOST_CLIENTS].T
    names = roster.class_names()
    heatmap = {
        "type": "heatmap",
        "z": counts.tolist(),
        "x": [as_label(roster.name_of(client)) for client in roster.clients[:MOST_CLIENTS]],
        "y": [as_label(name) for name in names[: len(counts)]] if len(counts) > 1 else ["all"],
        "colorscale": [[0, "#ffffff"], [1, COLOURS[0]]],
        "colorbar": {"title": {"text": "rows"}, "thickness": 12},
    }
    return figure(
        [heatmap], "client", "label", xaxis={"type": "category"}, yaxis={"type": "category"}
    )


def _by_client(histories: Sequence[History], key: str) -> Iterator[tuple[tuple[str], Figure]]:
    for history in histories:
        records = [record for record in history.records[0] if isinstance(record.get(key), dict)]
        if not records:
            continue
        records = records[:: max(1, len(records) // MOST_POINTS)]
        clients = sorted({client for r in records for client in r[key]}, key=int)[:MOST_CLIENTS]
        attackers = {str(client) for record in records for client in record.get("attackers", ())}
        values = [[record[key].get(client) for record in records] for client in clients]
        top = max(1, *(v for row in values for v in row if v is not None))
        scale = [[k / top, colour(k)] for k in range(top + 1)] if key == "clusters" else "Viridis"
        heatmap = {
            "type": "heatmap",
            "z": values,
            "zmin": 0,
            "zmax": top,
            "x": [record["round"] for record in records],
            "y": [
                as_label(history.roster.name_of(int(c))) + " (attacker)" * (c in attackers)
                for c in clients
            ],
            "colorscale": scale,
            "showscale": key != "clusters",
            "colorbar": {"thickness": 12},
            "hoverongaps": False,
        }
        yield (
            (f"{history.label}, seed {history.seed}",),
            figure([heatmap], "round", "client", yaxis={"type": "category"}),
        )
