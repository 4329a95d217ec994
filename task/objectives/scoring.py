"""Losses, and scores that follow from sums, so adding sites' tallies gives the pooled scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import Config
from task.data import features
from task.data.loading import is_standardized
from task.data.signature import Signature
from task.files import Arrays
from task.training.devices import upload

SCORES = ("val_", "test_", "unseen_", "distance", "evaluated", "personal_", "new_", "weights_")
"""How the keys begin that an evaluation adds to a round's record."""
LOG_ODDS_LIMIT = 16.0
RANK_CELLS = 2**18


@dataclass(frozen=True)
class Classification:
    classes: Sequence[str]
    weights: Tensor | None = None
    """Of each class in the training loss."""
    headline: ClassVar[str] = "accuracy"

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.weights is None:
            return nn.functional.cross_entropy(logits, labels)
        # Over the batch size, not the batch's weights, which would cancel in a one-class batch.
        weights = upload(self.weights, logits.device)
        return nn.functional.cross_entropy(logits, labels, weights, reduction="sum") / len(labels)

    def judge(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and its gradient in the logits."""
        if self.weights is not None or labels.ndim > 1:
            with torch.enable_grad():
                loss = self.loss(logits.requires_grad_(), labels)
            return loss.detach(), torch.autograd.grad(loss, logits)[0]
        log_p = logits.log_softmax(1)
        loss = nn.functional.nll_loss(log_p, labels)
        return loss, log_p.exp_().scatter_(1, labels[:, None], -1, reduce="add").div_(len(labels))

    def headlines(self, labels: np.ndarray, logits: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Return the headline score over each owner's rows; NaN for one that has none."""
        return _mean_by_owner(logits.argmax(1) == labels, owners)

    def empty(self) -> Arrays:
        count = len(self.classes)
        return {
            # For each class: examples that have it, were predicted as it, and both.
            "counts": np.zeros((3, count), np.int64),
            # For each class: a histogram of its log-odds, over other examples and over its own.
            "ranks": np.zeros((count, 2, min(2048, max(64, RANK_CELLS // count))), np.int64),
            "loss": np.zeros(()),
        }

    def tally(self, labels: np.ndarray, logits: np.ndarray) -> Arrays:
        count, _, bins = shape = self.empty()["ranks"].shape
        log_p = torch.from_numpy(logits).double().log_softmax(1)
        log_odds = (
            (log_p - torch.log1p(-log_p.exp())).nan_to_num().clamp(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT)
        )
        places = ((log_odds.numpy() / LOG_ODDS_LIMIT + 1) / 2 * (bins - 1)).round().astype(np.int64)
        places += (2 * np.arange(count) + (labels[:, None] == np.arange(count))) * bins
        predicted = logits.argmax(1)
        groups = (labels, predicted, labels[labels == predicted])
        return {
            "counts": np.array([np.bincount(group, minlength=count) for group in groups]),
            "ranks": np.bincount(places.ravel(), minlength=2 * count * bins).reshape(shape),
            "loss": np.array(-log_p.numpy()[np.arange(len(labels)), labels].sum()),
        }

    def rows(self, tally: Arrays) -> int | None:
        """Return the examples behind a tally, or None if no examples could give it."""
        actual, predicted, correct = tally["counts"]
        possible = (correct >= 0) & (correct <= np.minimum(actual, predicted))
        ranked = (tally["ranks"] >= 0).all() and (tally["ranks"][:, 1].sum(1) == actual).all()
        return (
            int(actual.sum())
            if possible.all() and ranked and actual.sum() == predicted.sum()
            else None
        )

    def scores(self, tally: Arrays) -> dict[str, Any]:
        actual, predicted, correct = tally["counts"]
        seen = actual + predicted > 0
        scores = {
            "accuracy": float(correct.sum() / actual.sum()),
            "f1": float(np.mean(2 * correct[seen] / (actual + predicted)[seen])),
            "loss": float(tally["loss"] / actual.sum()),
            "recall": {
                self.classes[c]: float(correct[c] / actual[c])
                for c in np.flatnonzero(actual).tolist()
            },
        }
        others, own = tally["ranks"].swapaxes(0, 1)
        pairs = others.sum(1) * own.sum(1)
        if pairs.any():
            ordered = (own * (others.cumsum(1) - others / 2)).sum(1)
            scores["auroc"] = float(np.mean(ordered[pairs > 0] / pairs[pairs > 0]))
        return scores


@dataclass(frozen=True)
class NumberPrediction:
    shift: np.ndarray
    scale: np.ndarray
    """A prediction in the data's own units is `output * scale + shift`."""
    headline: ClassVar[str] = "rmse"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum() / (2 * len(targets))

    def judge(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        errors = outputs.sub_(targets)
        slope = errors / len(targets)
        return errors.mul_(slope).sum().div_(2), slope

    def headlines(self, labels: np.ndarray, logits: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return np.sqrt(_mean_by_owner((((logits - labels) * self.scale) ** 2).mean(1), owners))

    def empty(self) -> Arrays:
        # For each output, the sums of: 1, |error|, error², target and target².
        return {"sums": np.zeros((5, len(self.scale)))}

    def tally(self, labels: np.ndarray, logits: np.ndarray) -> Arrays:
        targets = labels.astype(np.float64)
        errors = np.abs(logits - targets)
        terms = (np.ones_like(errors), errors, errors**2, targets, targets**2)
        return {"sums": np.array([term.sum(0) for term in terms])}

    def rows(self, tally: Arrays) -> int | None:
        return int(tally["sums"][0, 0]) if (tally["sums"][:3] >= 0).all() else None

    def scores(self, tally: Arrays) -> dict[str, Any]:
        _, absolute, squared, mean, mean_square = tally["sums"] / tally["sums"][0, 0]
        scores = {
            "loss": float(squared.sum() / 2),
            "rmse": float(np.sqrt(np.mean(squared * self.scale**2))),
            "mae": float(np.mean(absolute * self.scale)),
        }
        if (variance := (mean_square - mean**2).sum()) > 0:
            scores["r2"] = float(1 - squared.sum() / variance)
        return scores


Scoring = Classification | NumberPrediction


def _mean_by_owner(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.bincount(owners, values) / np.bincount(owners)


def scoring_for(config: Config, signature: Signature, class_counts: Sequence[int] = ()) -> Scoring:
    """`class_counts` are over the training rows of all clients."""
    if signature.targets:
        return NumberPrediction(*features.scaling(signature.targets, is_standardized(config.task)))
    if config.local.class_weights == "none" or not class_counts:
        return Classification(signature.classes)
    counts = torch.tensor(class_counts, dtype=torch.float32)
    return Classification(
        signature.classes, counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
    )


def personal_scores(scoring: Scoring, own: Mapping[str, Mapping[int, float]]) -> dict[str, Any]:
    """Summarise, for each split, the headline score of the clients that have rows in it."""
    name, scores = scoring.headline, {}
    for split, prefix in (("val", "val_"), ("test", "")):
        if values := sorted(own[split].values(), reverse=name == "rmse"):
            scores[f"{prefix}personal_{name}"] = float(np.mean(values))
            scores[f"{prefix}personal_worst_tenth"] = float(
                np.mean(values[: -(-len(values) // 10)])
            )
    return scores


def split_scores(scoring: Scoring, tallies: dict[str, Arrays]) -> dict[str, Any]:
    """Return keys such as `val_accuracy`, for the splits that have any rows."""
    return {
        f"{split}_{name}": value
        for split, tally in tallies.items()
        if scoring.rows(tally)
        for name, value in scoring.scores(tally).items()
    }
