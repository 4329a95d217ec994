"""The plots of one problem's runs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from server_app.nodes.participants import Participants
from undrift.report import drawing
from undrift.report.drawing import (
    MOST_CLIENTS,
    Figure,
    Figures,
    PlotMenu,
    as_label,
    by_row,
    colour,
    figure,
    plot_menu,
    short,
)
from undrift.report.findings import Problem
from undrift.report.history import AXES, FINAL, MOST_POINTS, History, ending
from undrift.report.naming import but_for_privacy
from undrift.report.units import Unit, title

CURVES = ("distance", "accuracy", "f1", "rmse", "loss", "worst_tenth", "epsilon")
MOST_SEEDS = 10
NEAR = 0.05
"""The default target lies within this share of the best final score."""


def site_plots(problem: Problem) -> list[PlotMenu]:
    unit, figures = Unit(problem.run_metric), {}
    for method in problem.methods:
        if rows := {site: asdict(g) | {"gain": g.mean} for site, g in method.site_gains.items()}:
            figures[method.name,] = drawing.gains(rows, unit, f"gain in {title(unit.key)}")
    note = (
        "Against training alone (strategy=local), with a 95% interval over the seeds, widened "
        "because they reuse the same rows. If a test file fixes the test rows, it leaves out their "
        "chance; undrift choose includes it."
    )
    return plot_menu("What each site gains", note, figures) or _client_gains(problem)


def _client_gains(problem: Problem) -> list[PlotMenu]:
    """A simulated client is another in each seed, so its gain has no interval."""
    boxes, labels, unit = list[dict[str, Any]](), list[str](), Unit(problem.run_metric)
    for method in (method for method in problem.methods if method.client_gains):
        gains = {
            f"client {client}, seed {seed}": gain
            for seed, each in method.client_gains.items()
            for client, gain in each.items()
        }
        boxes.append(_box(gains, len(boxes), problem.style(method), unit))
        labels.append(f"{method.name}: {sum(g < 0 for g in gains.values())} of {len(gains)} lose")
    if not boxes:
        return []
    x = f"gain in {title(unit.key)}" + (" (points)" if unit.is_share else "")
    return plot_menu(
        "What each client gains",
        "Against training alone (strategy=local), on the same test rows. A dot is one client in "
        "one seed, and left of zero it does better alone. A box holds the middle half of them.",
        {(): by_row(boxes, x, labels, shapes=[drawing.guide([0, 0], [0, 1], yref="paper")])},
    )


def _box(points: Mapping[str, float], row: int, style: int, unit: Unit) -> dict[str, Any]:
    is_few = len(points) <= 5 * MOST_CLIENTS
    box = {"type": "box", "y0": row, "x": short(points.values(), unit.factor)}
    dots = {"boxpoints": "all" if is_few else False, "pointpos": 0, "jitter": 0.6}
    hover = {"text": [*map(as_label, points)], "hoverinfo": "x+text"} if is_few else {}
    return box | dots | hover | {"marker": {"color": colour(style), "size": 4}}


def privacy_plots(problem: Problem) -> list[PlotMenu]:
    """Methods that differ only in how much noise they add lie on one line."""
    scored = {m.label: m for m in problem.methods if problem.metric in m.scores}
    private = {label: m for label, m in scored.items() if "epsilon" in m.scores}
    spent = {label: method.scores["epsilon"].mean for label, method in private.items()}
    levels = {m.name: m.scores[problem.metric].mean for n, m in scored.items() if n not in private}
    if len({*spent.values()}) + bool(levels) < 2:
        return []
    lines = but_for_privacy({label: method.runs for label, method in private.items()})
    points = {
        name: [(spent[label], private[label].scores[problem.metric].mean) for label in labels]
        for name, labels in lines.items()
    }
    firsts = [problem.style(private[labels[0]]) for labels in lines.values()]
    styles = firsts, [*map(problem.legend.index, levels)]
    return drawing.against_epsilon(points, levels, problem.unit(), styles)


def problem_plots(problem: Problem, target: float | None) -> list[PlotMenu]:
    histories = [History(method, problem.style(method)) for method in problem.methods]
    records = (record for history in histories for run in history.records for record in run)
    keys = {key for record in records for key in record if isinstance(record[key], float)}
    scores = sorted(
        (
            key
            for key in keys
            if key.endswith((*CURVES, problem.run_metric)) or key == problem.metric
        ),
        key=lambda k: (k != problem.metric, not k.startswith("test"), k),
    )
    drifts = sorted(key for key in keys if "drift" in key)
    seeds = sorted({seed for method in problem.methods for seed in method.seeds})[:MOST_SEEDS]
    curves = {
        f"seed {seed}": {
            h.name: run.summary.get("curves") or {}
            for h in histories
            for run in h.runs
            if run.seed == seed
        }
        for seed in seeds
    }
    return [
        *drawing.objective_curves(curves, problem.legend, "These are of all test rows."),
        *plot_menu(
            "Learning",
            "The mean over seeds, with a band of one standard deviation. In a round, the clients "
            "train and the server combines what they learnt. A star is a score from after the "
            "last round: after a final fit, such as refit=ridge, or of models that clients make "
            "only then. Click a name to hide it.",
            {
                (title(k), f"by {a}"): _curves(problem, histories, k, a)
                for k in scores
                for a in AXES
                if any(h.records[0] and a in h.axes for h in histories)
            },
        ),
        *plot_menu(
            "Rounds to a target",
            "The first round in which the score got that far, over the seeds in which it did. "
            "Only rounds in which all were scored count. A method that was scored only at the end "
            "has no bar.",
            _to_target(problem, histories, target),
        ),
        *plot_menu(
            "Each client's own score",
            "A dot is one client in one seed, and a box holds the middle half of them.",
            _per_client(problem),
        ),
        *plot_menu(
            "Drift between clients' updates",
            "An update is a client's change to the model in a round. Cosine is how well their "
            "directions agree, up to 1, and spread is how far they lie from their mean.",
            {(title(key),): _curves(problem, histories, key, "rounds") for key in drifts},
        ),
        *plot_menu(
            "The split",
            "How many training rows of each label each client has.",
            {
                (f"seed {r.seed}",): _label_map(r.participants)
                for r in problem.methods[0].runs[:MOST_SEEDS]
            },
        ),
        *plot_menu(
            "Reliability",
            "How far the aggregation rule trusted each client. A gap is a round that it sat out.",
            _by_client(histories, "reliability"),
        ),
        *plot_menu(
            "Clusters",
            "The group that each client was put in. A gap is a round that it sat out.",
            _by_client(histories, "clusters"),
        ),
    ]


def _curves(problem: Problem, histories: Sequence[History], key: str, axis: str) -> Figure:
    traces, unit, marks = list[dict[str, Any]](), problem.unit(key), []
    for history in histories:
        if not (curve := history.curve(key)).get(axis):
            continue
        x, (mean, sd) = curve[axis], (unit.factor * np.array(curve[n]) for n in ("mean", "sd"))
        if sd.any() and key != "distance":
            band = {"x": short([*x, *x[::-1]]), "y": short([*(mean + sd), *(mean - sd)[::-1]])}
            style = {"fill": "toself", "fillcolor": f"{colour(history.style)}22", "mode": "none"}
            quiet = {"legendgroup": history.name, "showlegend": False, "hoverinfo": "skip"}
            traces.append(band | style | quiet)
        words = ending(curve["rounds"]) if history.records[0][-1]["round"] > 1 else ""
        traces += drawing.learning_lines(history.style, history.name, x, mean, words)
    if key in problem.constant:
        level = [unit.factor * problem.constant[key].mean] * 2
        label = {"text": "a constant", "textposition": "end", "font": {"size": 11}}
        marks = [drawing.guide([0, 1], level, xref="paper", label=label)]
    scale = {"type": "log" if key == "distance" else "linear"}
    return figure(traces, AXES[axis], unit.heading, yaxis=scale, shapes=marks, showlegend=True)


def _to_target(problem: Problem, histories: Sequence[History], target: float | None) -> Figures:
    metric, sign = problem.metric, problem.sign
    if metric not in problem.methods[0].scores:
        return {}
    best = problem.methods[0].scores[metric].mean
    goal = best - sign * NEAR * abs(best) if target is None else target
    # Clients' own models are scored more rarely, which must not make them look slower.
    scored = [set(history.curve(metric, None)["rounds"]) for history in histories]
    followed = [own for own in scored if len(own) > 1]
    common, rounds, notes = set.intersection(*followed) if followed else set(), [], []
    for place, (history, own) in enumerate(zip(histories, scored, strict=True)):
        is_followed = len(own) > 1 or own == {1}
        there = [
            [
                r["round"]
                for r in run
                if (r["round"] in common or FINAL in r or len(own) == 1)
                and sign * r.get(metric, np.nan) >= sign * goal
            ]
            for run in history.records
        ]
        reached = [each[0] for each in there if each]
        rounds.append(statistics.fmean(reached) if reached and is_followed else None)
        words = f"{len(reached)} of {len(there)} seeds" if reached else "never reached"
        if reached and not is_followed:
            words += " by the end, and scored only then"
        elif common and min(common) > 1 and min(common) in reached:
            words += f", perhaps before round {min(common):g}, the first that counts"
        placed = {"x": 0, "xref": "paper", "y": place, "xanchor": "left", "xshift": 4}
        notes.append(placed | {"text": words, "showarrow": False, "bgcolor": "#ffffffdd"})
    shades = {"color": [colour(history.style) for history in histories]}
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": rounds,
        "y": [*range(len(rounds))],
        "marker": shades,
    }
    names, axis = [history.name for history in histories], {"rangemode": "nonnegative"}
    drawn = by_row([bars | {"hoverinfo": "x"}], "rounds", names, annotations=notes, xaxis=axis)
    return {(f"{title(metric)} {problem.unit().amount(goal)}",): drawn}


def _per_client(problem: Problem) -> Figures:
    boxes, names, unit = list[dict[str, Any]](), list[str](), Unit(problem.run_metric)
    for method in problem.methods:
        own = [(run, run.summary.get("personal_by_client") or {}) for run in method.runs]
        points = {
            f"{r.participants.who(int(c))}, seed {r.seed}": v
            for r, each in own
            for c, v in each.items()
        }
        if points:
            boxes.append(_box(points, len(names), problem.style(method), unit))
            names.append(method.name)
    return {(): by_row(boxes, f"{unit.heading} on its own test rows", names)} if boxes else {}


def _label_map(participants: Participants) -> Figure:
    counts = np.array(participants.label_counts)[:MOST_CLIENTS, :MOST_CLIENTS].T
    names = participants.class_names()
    heatmap = {
        "type": "heatmap",
        "z": counts.tolist(),
        "x": [
            as_label(participants.name_of(client)) for client in participants.clients[:MOST_CLIENTS]
        ],
        "y": [as_label(name) for name in names[: len(counts)]] if len(counts) > 1 else ["all"],
        "colorscale": [[0, "#ffffff"], [1, colour(0)]],
        "colorbar": {"title": {"text": "rows"}, "thickness": 12},
    }
    return figure(
        [heatmap], "client", "label", xaxis={"type": "category"}, yaxis={"type": "category"}
    )


def _by_client(histories: Sequence[History], key: str) -> Figures:
    return {
        (history.name, f"seed {run.seed}"): _client_map(records, run.participants, key)
        for history in histories
        for run in history.runs[:MOST_SEEDS]
        if (records := [record for record in run.records if isinstance(record.get(key), dict)])
    }


def _client_map(records: Sequence[dict[str, Any]], participants: Participants, key: str) -> Figure:
    records = records[:: max(1, len(records) // MOST_POINTS)]
    clients = sorted({client for r in records for client in r[key]}, key=int)[:MOST_CLIENTS]
    attackers = {str(client) for record in records for client in record.get("attackers", ())}
    values = [[record[key].get(client) for record in records] for client in clients]
    top = max([1, *(v for row in values for v in row if v is not None)])
    scale: dict[str, Any] = {"zmin": 0, "zmax": top, "colorscale": "Viridis"}
    bar: dict[str, Any] = {"title": {"text": key.removesuffix("s")}, "thickness": 12}
    if key == "clusters":
        steps = [[(k + end) / (top + 1), colour(k)] for k in range(top + 1) for end in (0, 1)]
        scale, bar = {"zmin": -0.5, "zmax": top + 0.5, "colorscale": steps}, bar | {"dtick": 1}
    heatmap = scale | {
        "type": "heatmap",
        "z": values,
        "x": [record["round"] for record in records],
        "y": [
            as_label(participants.name_of(int(c)) + (" (attacker)" if c in attackers else ""))
            for c in clients
        ],
        "colorbar": bar,
        "hoverongaps": False,
    }
    return figure([heatmap], "round", "client", yaxis={"type": "category"})
