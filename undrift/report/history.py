"""A method's scores round by round, averaged over its runs."""

import itertools
import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from undrift.report.findings import Method

AXES = {
    "rounds": "round",
    "bytes": "MB sent, both ways",
    "time": "seconds",
    "virtual time": "virtual seconds",
}
MOST_POINTS = 300


class History:
    """Of its completed runs, or of the rest if it has none."""

    def __init__(self, method: Method) -> None:
        self.runs = [run for run in method.runs if run.is_complete] or method.runs
        self.name, self.records = method.name, list[list[dict[str, Any]]]()
        for run in self.runs:
            sent = itertools.accumulate(
                (r["bytes_up"] + r["bytes_down"]) / 1e6 for r in run.records
            )
            seconds = itertools.accumulate(record["seconds"] for record in run.records)
            self.records.append(
                [
                    record
                    | {
                        "rounds": record["round"],
                        "bytes": megabytes,
                        "time": time,
                        "virtual time": record.get("virtual_seconds"),
                    }
                    for record, megabytes, time in zip(run.records, sent, seconds, strict=True)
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
                by_round[record["round"]].append(record)
        whole = [group for _, group in sorted(by_round.items()) if len(group) == len(self.records)]
        whole = whole[:: -max(1, len(whole) // most)][::-1] if most else whole
        curve = {
            n: [statistics.fmean(r[k] for r in group) for group in whole]
            for n, k in (("mean", key), *((a, a) for a in self.axes))
        }
        return curve | {"sd": [float(np.std([r[key] for r in g], ddof=len(g) > 1)) for g in whole]}
