"""Scores under secure aggregation: a site's share of the sum, and the scores that it keeps."""

from typing import Any

import numpy as np

from conf import formats
from strategies.privacy.masking import FEWEST_MASKED
from strategies.transport.state_store import StateStore
from task.documents import read_document, write_document
from task.files import Arrays
from task.loading.shares import SPLITS
from task.objectives.base import Objective
from task.objectives.scoring import score_names, site_scores

HELD_BACK = "held back"
"""Two flags in an answer: that the client adapted at a lower rate, and that it did not adapt."""
PARTIAL = "partial"
"""Two flags: that a class of its test rows is small, and that it is too small to have test rows."""
EXACT = "exact"
"""Each of the test scores of the site's own predictor, beside a 1."""
NEW = "new "
"""Prefixes the splits of the clients that never train."""
_FILE = "scores.json"


def summand(answer: Arrays, is_new: bool = False, newcomers: int = 0) -> Arrays:
    """Return the parts of an answer that mean something once they are added to others'."""
    sums = {name: answer[name] for name in answer.keys() - {"digest", "rows", EXACT}}
    for split in SPLITS:
        own, blank = answer[split], np.zeros_like(answer[split])
        sums[split] = blank if is_new else own
        sums[NEW + split] = own if is_new and newcomers >= FEWEST_MASKED else blank
    if is_new and newcomers < FEWEST_MASKED:
        sums[HELD_BACK] = np.zeros_like(answer[HELD_BACK])
    return sums


def mean_scores(objective: Objective, sums: Arrays) -> dict[str, float]:
    """Return the means over the clients of their own predictors' `metric`."""
    scores = {}
    for group, whose in (("", "personal"), (NEW, "new_client")):
        for split, prefix in (("val", "val_"), ("test", "")):
            total, count = sums[group + split].tolist()
            if count >= 1:
                scores[f"{prefix}{whose}_{objective.metric}"] = total / count
    return scores


def own_scores(objective: Objective, answer: Arrays) -> dict[str, Any] | None:
    """Return a site's line of the summary, if its answer has one."""
    own = {n.removeprefix("own."): sums for n, sums in answer.items() if n.startswith("own.")}
    if not own:
        return None
    exact = zip(score_names(objective), answer[EXACT].tolist(), strict=False)
    scores = site_scores(objective, answer["rows"].tolist(), own)
    return scores | {f"test_{name}": score for name, (score, is_told) in exact if is_told}


def keep_own_scores(store: StateStore, objective: Objective, answer: Arrays) -> None:
    """The server cannot list each site's scores, so the site writes them down itself."""
    if scores := own_scores(objective, answer):
        write_document(store.folder / _FILE, scores, formats.RUN)


def kept_scores(store: StateStore) -> dict[str, Any] | None:
    path = store.folder / _FILE
    stored = read_document(path, formats.RUN) if path.is_file() else {}
    return {key: value for key, value in stored.items() if key != "format_version"} or None
