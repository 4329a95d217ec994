"""Cut a series' rows into windows, each with the changes that follow it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from conf.errors import BadInputError
from conf.schema import Series
from task.data.examples import Examples


@dataclass(frozen=True)
class Windows:
    """Stands in for an array of `[windows, steps, features]`, whose windows overlap.

    The first feature is the series itself. Its last step is its level, and the steps before are
    differences from that, which are alike at every site and in every season.
    """

    rows: np.ndarray
    starts: np.ndarray
    steps: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        windows = self.rows[self.starts[chosen, None] + np.arange(self.steps)]
        windows[:, :-1, 0] -= windows[:, -1:, 0]
        return windows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def require_windows(
    cut: Mapping[str, Examples], splits: Mapping[str, Examples], task: Series, is_site: bool
) -> None:
    """One of several sites may have too few rows to be tested."""
    for name in ["train"] if is_site else ["train", "test"]:
        if not len(cut[name]):
            longest = np.bincount(np.asarray(splits[name].stretches), minlength=1).max()
            raise BadInputError(
                f"task.window and task.horizon need {task.window + task.horizon} rows with no gap "
                f"in '{task.time}', and the {name} rows have {longest} at most. Lower them; or if "
                "gaps such as weekends do not matter, number the rows and make that task.time"
            )


def windows_of(rows: Examples, task: Series) -> Examples:
    """`rows` are of one split, so that no window reaches into another."""
    window, horizon = task.window, task.horizon
    stretches, reach = np.asarray(rows.stretches), window + horizon - 1
    starts = np.flatnonzero(stretches[: max(0, len(rows) - reach)] == stretches[reach:])
    values, last = rows.labels[:, 0], starts[:, None] + window - 1
    return Examples(
        cast(np.ndarray, Windows(np.asarray(rows.inputs), starts, window)),
        values[last + 1 + np.arange(horizon)] - values[last],
        sites=None if rows.sites is None else rows.sites[starts],
        people=None if rows.people is None else rows.people[starts],
    )
