"""A multirun's table and learning curves, with the jobs that differ only in seed pooled."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from server_app.run_folder import RunFolder

Groups = Mapping[str, Sequence[RunFolder]]

_FORMATS = {"test_accuracy": ".3f", "test_f1": ".3f", "distance": ".2e", "test_rmse": ".4g"}


def format_table(groups: Groups) -> str:
    keys = _scores(groups)
    rows = [["", "completed", *map(_title, keys), "MB up", "MB down"]]
    for label, folders in groups.items():
        summaries = [folder.summary() or {} for folder in _completed(folders)]
        scores = [_mean_and_sd([s.get(key) for s in summaries], _FORMATS[key]) for key in keys]
        traffic = [
            f"{statistics.fmean(s[key] for s in summaries) / 1e6:,.2f}" if summaries else "-"
            for key in ("bytes_up", "bytes_down")
        ]
        rows.append([label, f"{len(summaries)}/{len(folders)}", *scores, *traffic])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )


def plot_curves(groups: Groups, path: Path) -> bool:
    """Return whether there was anything to draw."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, key = figure.subplots(), _scores(groups)[0]
    for label, folders in groups.items():
        by_round = defaultdict(list)
        for record in (line for folder in _completed(folders) for line in folder.metrics()):
            if key in record:
                by_round[record["round"]].append(record[key])
        if rounds := sorted(by_round):
            mean = np.array([np.mean(by_round[r]) for r in rounds])
            sd = np.array([np.std(by_round[r], ddof=len(by_round[r]) > 1) for r in rounds])
            axes.plot(rounds, mean, marker=".", label=label.replace("$", r"\$"))
            axes.fill_between(rounds, mean - sd, mean + sd, alpha=0.15)
    if not axes.lines:
        return False
    axes.set(xlabel="round", ylabel=f"{_title(key)} (mean ± sd over seeds)")
    axes.set_yscale("log" if key == "distance" else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
    return True


def _completed(folders: Sequence[RunFolder]) -> list[RunFolder]:
    return [folder for folder in folders if (folder.summary() or {}).get("status") == "completed"]


def _scores(groups: Groups) -> list[str]:
    """Return the scores that these runs' tasks have."""
    summaries = [folder.summary() or {} for folders in groups.values() for folder in folders]
    found = [key for key in _FORMATS if any(s.get(key) is not None for s in summaries)]
    return found or ["test_accuracy"]


def _title(key: str) -> str:
    return key.replace("_", " ").replace("f1", "F1")


def _mean_and_sd(scores: Sequence[float | None], style: str) -> str:
    values = [score for score in scores if score is not None]
    if len(values) < 2:
        return f"{values[0]:{style}}" if values else "-"
    return f"{statistics.fmean(values):{style}} ± {statistics.stdev(values):{style}}"
