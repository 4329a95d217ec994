"""From a model's outputs to tallies, and from tallies to the keys of a round's record."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from task.files import Arrays, as_json
from task.objectives.base import Objective
from task.objectives.defaults import TalliedRows

SCORES = ("val_", "test_", "unseen_", "distance", "evaluated", "personal_", "new_", "weights_")
"""How the keys begin that an evaluation adds to a round's record."""

DETAILS = ("sites", "constant", "curves", "left_out")
"""The keys that only a run's last evaluation has."""
TALLY_VALUES = 2**22
"""Outputs to tally at a time, which bounds the memory that many classes take."""
LARGE_TALLY = 1024

OwnScores = dict[str, dict[int, float]]
"""For `val` and `test`, each client's `metric` on its own rows."""


def tally_of(objective: Objective, labels: np.ndarray, outputs: np.ndarray) -> Arrays:
    if not len(labels):
        return blank_tally(objective)
    size, total = max(1, TALLY_VALUES // (outputs[0].size or 1)), dict[str, np.ndarray]()
    for start in range(0, len(labels), size):
        part = np.require(outputs[start : start + size], requirements=["C", "W"])
        sums = _tally(objective, labels[start : start + size], part)
        total = {name: np.asarray(total[name] + sums[name]) for name in total} or sums
    return total


def constant_tally(objective: Objective, labels: np.ndarray, outputs: np.ndarray) -> Arrays:
    """Tally a predictor that gives every row the same `outputs`."""
    untrained, same = constant_scored_as(objective, len(labels), outputs)
    return tally_of(untrained, labels, same)


def constant_scored_as(
    objective: Objective, rows: int, outputs: np.ndarray
) -> tuple[Objective, np.ndarray]:
    """Return the Objective without the class weights of training, and `outputs` for each row."""
    (untrained := copy.copy(objective)).class_weights = ()
    return untrained, np.broadcast_to(outputs.astype(np.float32), (rows, *outputs.shape))


def _tally(objective: Objective, labels: np.ndarray, outputs: np.ndarray) -> Arrays:
    sums = {"rows": len(labels), **objective.tally(labels, outputs)}
    if "loss" not in sums:
        mean = objective.loss(torch.from_numpy(outputs), torch.tensor(labels))
        sums["loss"] = len(labels) * float(mean)
    return {name: np.asarray(value, np.float64) for name, value in sums.items()}


def dummy_labels(objective: Objective) -> np.ndarray:
    """Return placeholder labels, to learn the shapes and names of an Objective's results."""
    if objective.reads_text:
        return objective.encode(np.array([*objective.classes[:2]], object))
    return objective.encode(np.outer([1.0, 2.0], np.ones(len(objective.targets))))


def _dummy_tally(objective: Objective) -> Arrays:
    labels = dummy_labels(objective)
    with np.errstate(all="ignore"):
        return tally_of(objective, labels, np.zeros((len(labels), objective.outputs), np.float32))


def blank_tally(objective: Objective) -> Arrays:
    return {name: np.zeros_like(sums) for name, sums in _dummy_tally(objective).items()}


def histograms_of(objective: Objective) -> set[str]:
    """Return the names of a tally's large arrays of counts."""
    labels = dummy_labels(objective)
    with np.errstate(all="ignore"):
        sums = objective.tally(labels, np.zeros((len(labels), objective.outputs), np.float32))
    arrays = {name: np.asarray(value) for name, value in sums.items()}
    return {name for name, a in arrays.items() if a.dtype.kind in "iu" and a.size >= LARGE_TALLY}


def score_names(objective: Objective) -> list[str]:
    """Return the scores that are one number each."""
    with np.errstate(all="ignore"):
        scores = objective.scores(_dummy_tally(objective))
    return list(
        dict.fromkeys(["loss", *(n for n, v in scores.items() if not isinstance(v, Mapping))])
    )


def left_out_of(
    objective: Objective, thin: Sequence[str], unscored: Sequence[str]
) -> dict[str, list[str]]:
    """Return for each test score the sites that it lacks: `thin` ones have a small class among
    their test rows, and `unscored` ones have too few people to hold any out."""
    lost = needing_every_class(objective) if thin else ()
    each = {n: sorted([*(thin if n in lost else ()), *unscored]) for n in score_names(objective)}
    return {name: sites for name, sites in each.items() if sites}


def needing_every_class(objective: Objective) -> set[str]:
    """Return the scores to which a site with a small class adds nothing."""
    labels = dummy_labels(objective)
    outputs = np.zeros((len(labels), objective.outputs), np.float32)
    rows = TalliedRows(labels, outputs, None, len(labels) + 1)
    tally = objective.protected(_dummy_tally(objective), rows)[0]
    return {*score_names(objective)} - scores_of(objective, tally).keys()


def scores_of(objective: Objective, tally: Arrays) -> dict[str, Any]:
    """Leaves out a score that these rows do not define. A loss that is not finite stays."""
    with np.errstate(all="ignore"):
        scores = as_json(objective.scores(tally))
    defined = {name: value for name, value in scores.items() if value is not None}
    return {"loss": float(tally["loss"] / tally["rows"])} | defined if tally["rows"] else {}


def split_scores(objective: Objective, tallies: Mapping[str, Arrays]) -> dict[str, Any]:
    """Return keys such as `val_accuracy`, for the splits that have any rows."""
    return {
        f"{split}_{name}": value
        for split, tally in tallies.items()
        if tally["rows"]
        for name, value in scores_of(objective, tally).items()
    }


def site_scores(objective: Objective, rows: Sequence[float], test: Arrays | None) -> dict[str, Any]:
    """Describe a site by its training, validation and test `rows`, and its test scores."""
    counts = {"rows": int(sum(rows)), "train_rows": int(rows[0]), "test_rows": int(rows[-1])}
    return counts | (split_scores(objective, {"test": test}) if test else {})


def curves_of(objective: Objective, tally: Arrays) -> dict[str, Any]:
    return as_json(objective.curves(tally)) if tally["rows"] else {}


def is_error(kind: Objective | type[Objective], name: str) -> bool:
    return name == "loss" or name in kind.lower_is_better


def personal_scores(objective: Objective, own: OwnScores) -> dict[str, Any]:
    """Summarise, for each split, the `metric` of the clients that have rows in it."""
    name, scores = objective.metric, {}
    for split, prefix in (("val", "val_"), ("test", "")):
        if values := sorted(own[split].values(), reverse=is_error(objective, name)):
            scores[f"{prefix}personal_{name}"] = float(np.mean(values))
            scores[f"{prefix}personal_worst_tenth"] = float(
                np.mean(values[: -(-len(values) // 10)])
            )
    return scores
