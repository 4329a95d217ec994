"""A classifier's tally, and the scores and curves that follow from it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from task.files import Arrays

LOG_ODDS_LIMIT = 16.0
RANK_CELLS = 2**18
CALIBRATION_BINS = 10
CURVE_POINTS = 100
CELL_EDGES = np.array([-5, -4, -3, -2.25, -1.5, -0.75, 0, 0.75, 1.5, 2.25, 3, 4, 5])
"""Of the log-odds. They are few, since every cell gets noise."""

Smoothing = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From each row's value and kind, to values that tell of no one row."""


def tally(labels: np.ndarray, logits: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    rows, count = logits.shape
    log_p = torch.from_numpy(logits).double().log_softmax(1)
    probabilities, each = log_p.exp().nan_to_num().numpy(), np.arange(rows)
    groups = (labels, predicted, labels[labels == predicted])
    return {
        # For each class: examples that have it, were predicted as it, and both.
        "counts": np.array([np.bincount(group, minlength=count) for group in groups]),
        "correct": len(groups[-1]),
        **histograms(labels, logits),
        "squares": np.square(probabilities).sum() - 2 * probabilities[each, labels].sum() + rows,
        "loss": -log_p.numpy()[each, labels].sum(),
    }


def histograms(
    labels: np.ndarray, logits: np.ndarray, smooth: Smoothing | None = None
) -> dict[str, np.ndarray]:
    rows, count = logits.shape
    bins = min(2048, max(64, RANK_CELLS // count))
    log_p = torch.from_numpy(logits).double().log_softmax(1)
    log_odds = (log_p - torch.log1p(-log_p.exp())).nan_to_num().numpy()
    log_odds, is_own = (
        log_odds.clip(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT),
        labels[:, None] == np.arange(count),
    )
    # Of two classes the second one's probability is judged, and otherwise the likeliest's.
    judged = np.ones(rows, np.int64) if count == 2 else logits.argmax(1)
    stated = log_p.exp().nan_to_num().numpy()[np.arange(rows), judged]
    if smooth:
        log_odds = np.column_stack([*map(smooth, log_odds.T, is_own.T.astype(np.int64))])
        log_odds = log_odds.clip(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT)
        stated = smooth(stated, labels).clip(0, 1)
    places = ((log_odds / LOG_ODDS_LIMIT + 1) / 2 * (bins - 1)).round().astype(np.int64)
    places += (2 * np.arange(count) + is_own) * bins
    binned = np.minimum(stated * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    return {
        # For each class: a histogram of its log-odds, over other examples and over its own.
        "ranks": np.bincount(places.ravel(), minlength=2 * count * bins).reshape(count, 2, -1),
        # For each bin of probability: its examples, their probabilities, and those that held.
        "calibration": np.array(
            [np.bincount(binned, w, CALIBRATION_BINS) for w in (None, stated, labels == judged)]
        ),
    }


def scores(sums: Arrays, classes: Sequence[str], has_event: bool) -> dict[str, Any]:
    """With an event, F1 and PR-AUC are of the second class. Otherwise each is a class mean."""
    (actual, predicted, correct), rows = sums["counts"], sums["rows"]
    judged = np.arange(len(classes)) == 1 if has_event else np.ones(len(classes), bool)
    seen, recall = judged & (actual + predicted > 0), correct / actual
    _, stated, held = sums["calibration"]
    filled = sums["ranks"].any((0, 1))  # few bins are, for a small client
    others, own = sums["ranks"][..., filled].swapaxes(0, 1)
    is_ranked = others.sum(1) * own.sum(1) > 0
    ordered = (own * (others.cumsum(1) - others / 2)).sum(1) / (others.sum(1) * own.sum(1))
    found, flagged = (counts[:, ::-1].cumsum(1) for counts in (own, own + others))
    precision = (own[:, ::-1] * found / flagged.clip(1)).sum(1) / own.sum(1)
    return {
        "accuracy": sums["correct"] / rows,
        "balanced_accuracy": _mean(recall[actual > 0]),
        "f1": _mean(2 * correct[seen] / (actual + predicted)[seen]),
        "auroc": _mean(ordered[is_ranked]),
        "pr_auc": _mean(precision[is_ranked & judged]),
        "brier": sums["squares"] / rows / (2 if len(classes) == 2 else 1),
        "calibration_error": np.abs(stated - held).sum() / actual.sum(),
        **({"sensitivity": recall[1], "specificity": recall[0]} if has_event else {}),
        "recall": {classes[c]: recall[c] for c in np.flatnonzero(actual).tolist()},
    }


def curves(sums: Arrays) -> dict[str, Any]:
    count, stated, held = sums["calibration"][:, sums["calibration"][0] > 0]
    if not len(count):
        return {}
    found = {"calibration": {"predicted": stated / count, "observed": held / count, "rows": count}}
    others, own = sums["ranks"][-1, :, ::-1]
    if len(sums["ranks"]) == 2 and others.any() and own.any():
        steps = np.flatnonzero(others + own)
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, CURVE_POINTS).round().astype(int))]
        false, true = (np.append(0, c.cumsum()[steps] / c.sum()).round(4) for c in (others, own))
        found["roc"] = {"false_positive_rate": false, "true_positive_rate": true}
    return found


def cells(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Count each class's rows by their log-odds, or with more than two, as wrong or right."""
    count = logits.shape[1]
    if count == 2:
        places, width = (
            np.searchsorted(CELL_EDGES, logits[:, 1] - logits[:, 0]),
            len(CELL_EDGES) + 1,
        )
    else:
        places, width = logits.argmax(1) == labels, 2
    return np.bincount(labels * width + places, minlength=count * width).reshape(count, width)


def cell_scores(counts: np.ndarray, has_event: bool) -> dict[str, Any]:
    """Counts below 0 stay, since cutting them off would bias every score."""
    actual, half, found = counts.sum(1), counts.shape[1] // 2, {}
    correct = counts[:, half:].sum(1)
    if len(counts) == 2:
        others, own = counts
        correct[0] = others[:half].sum()
        if (actual > 0).all():
            found["auroc"] = (own * (others.cumsum() - others / 2)).sum() / actual.prod()
            if has_event:
                found["specificity"], found["sensitivity"] = correct / actual
    found["accuracy"] = correct.sum() / actual.sum()
    found["balanced_accuracy"] = _mean((correct / actual)[actual > 0].clip(0, 1))
    return {name: np.clip(score, 0, 1) for name, score in found.items()}


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else np.nan
