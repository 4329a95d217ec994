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


def format_table(groups: Groups) -> str:
    rows = [["", "completed", "test accuracy", "test F1", "MB up", "MB down"]]
    for label, folders in groups.items():
        summaries = [folder.summary() or {} for folder in _completed(folders)]
        scores = [_mean_and_sd([s[key] for s in summaries]) for key in ("test_accuracy", "test_f1")]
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
    axes = figure.subplots()
    for label, folders in groups.items():
        by_round = defaultdict(list)
        for record in (line for folder in _completed(folders) for line in folder.metrics()):
            if "test_accuracy" in record:
                by_round[record["round"]].append(record["test_accuracy"])
        if rounds := sorted(by_round):
            mean = np.array([np.mean(by_round[r]) for r in rounds])
            sd = np.array([np.std(by_round[r], ddof=len(by_round[r]) > 1) for r in rounds])
            axes.plot(rounds, mean, marker=".", label=label.replace("$", r"\$"))
            axes.fill_between(rounds, mean - sd, mean + sd, alpha=0.15)
    if not axes.lines:
        return False
    axes.set(xlabel="round", ylabel="test accuracy (mean ± sd over seeds)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)
    return True


def _completed(folders: Sequence[RunFolder]) -> list[RunFolder]:
    return [folder for folder in folders if (folder.summary() or {}).get("status") == "completed"]


def _mean_and_sd(scores: Sequence[float | None]) -> str:
    values = [score for score in scores if score is not None]
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else "-"
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"
