"""A method's scores round by round, averaged over its runs."""

import itertools
import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from task.objectives.scoring import SCORES
from undrift.report.findings import Method
from undrift.report.gathering import COSTS, ReportedRun

AXES = {
    "rounds": "round",
    "bytes": "MB sent, both ways",
    "time": "seconds",
    "virtual time": "virtual seconds",
}
MOST_POINTS = 300
FINAL = "is_final"
"""Marks the scores after a last step, such as a refit, that follows the last round."""


class History:
    """Of its completed runs, or of the rest if it has none."""

    def __init__(self, method: Method, style: int) -> None:
        self.style = style
        self.runs = [run for run in method.runs if run.is_complete] or method.runs
        self.name, self.records = method.name, list[list[dict[str, Any]]]()
        for run in self.runs:
            records = _with_final_scores(run)
            sent = itertools.accumulate((r["bytes_up"] + r["bytes_down"]) / 1e6 for r in records)
            seconds = itertools.accumulate(record["seconds"] for record in records)
            self.records.append(
                [
                    record
                    | {
                        "rounds": record["round"],
                        "bytes": megabytes,
                        "time": time,
                        "virtual time": record.get("virtual_seconds"),
                    }
                    for record, megabytes, time in zip(records, sent, seconds, strict=True)
                ]
            )

    @property
    def axes(self) -> list[str]:
        records = [*itertools.chain(*self.records)]
        return [axis for axis in AXES if all(record[axis] is not None for record in records)]

    def curve(self, key: str, most: int | None = MOST_POINTS) -> dict[str, list[float]]:
        """Return the mean, its deviation, and each of `axes`, in the rounds that every run has."""
        by_round = defaultdict(list)
        for record in itertools.chain(*self.records):
            if isinstance(record.get(key), float):
                by_round[record["round"], FINAL in record].append(record)
        whole = [group for _, group in sorted(by_round.items()) if len(group) == len(self.records)]
        if most:  # the last two stay, since they may be the last round and a final step
            whole = whole[:-1][:: -max(1, len(whole) // most)][::-1] + whole[-1:]
        curve = {
            n: [statistics.fmean(r[k] for r in group) for group in whole]
            for n, k in (("mean", key), *((a, a) for a in self.axes))
        }
        return curve | {"sd": [float(np.std([r[key] for r in g], ddof=len(g) > 1)) for g in whole]}


def _with_final_scores(run: ReportedRun) -> list[dict[str, Any]]:
    """The summary has scores that no round has: those of the last evaluation, or of a refit."""
    if not (run.is_complete and run.records):
        return run.records
    *earlier, last = run.records
    final = {k: v for k, v in run.summary.items() if k.startswith(SCORES) and isinstance(v, float)}
    if all(last.get(key, score) == score for key, score in final.items()):
        return [*earlier, last | final]
    costs = {key: max(0, run.summary[key] - sum(r[key] for r in run.records)) for key in COSTS}
    when = {key: last[key] for key in ("round", "virtual_seconds") if key in last}
    return [*run.records, when | costs | final | {FINAL: True}]


def ending(rounds: list[float]) -> str:
    """Return the words for a curve's last point, if it is not just the last of its rounds."""
    if len(rounds) > 1 and rounds[-1] == rounds[-2]:
        return "final fit"
    return "scored only at the end" if len(rounds) == 1 else ""
