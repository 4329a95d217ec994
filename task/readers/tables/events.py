"""Read whether each row's event happened, for `task.duration`."""

from collections.abc import Sequence

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data.signature import key
from task.objectives.events import happened
from task.readers.tables.classes import as_event, read_classes
from task.readers.tables.sheet import Sheet

INVERTED = ("cens", "alive", "surviv", "living")
"""In a column whose name has one of these, a 1 may well mean that there was no event."""


def read_events(
    sheets: Sequence[Sheet], task: schema.UsersData, is_site: bool
) -> tuple[list[np.ndarray], list[str]]:
    """Return each sheet's 0s and 1s, and the labels in `task.positive` that no row has.

    Without that setting each name must speak for itself, since a site may have only one of them.
    """
    title = task.labels[0]
    names, codes = read_classes(sheets, title, is_event=True)
    if task.positive:
        is_event, lacking = as_event(sheets[0], names, task.positive, is_site)
        return [is_event[own].astype(np.float64) for own in codes], lacking
    meanings = [*map(happened, names)]
    if None in meanings or any(word in key(title) for word in INVERTED):
        error = BadInputError(
            f"it is not clear which value of column '{title}' is the event; "
            "name it with task.positive=VALUE, and all others count as censored"
        )
        error.add_note("it has " + ", ".join(name[:40] for name in names[:20]))
        raise error
    return [np.array(meanings, np.float64)[own] for own in codes], []


def check_durations(sheets: Sequence[Sheet], title: str, durations: Sequence[np.ndarray]) -> None:
    for sheet, values in zip(sheets, durations, strict=True):
        for place in np.flatnonzero(values < 0):
            problem = f"column '{title}' (task.duration) is negative"
            raise sheet.fault(int(place), problem, sheet.texts(title)[place].as_py())
