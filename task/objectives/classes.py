"""`task.target=class`: one of several names for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from task.files import Arrays
from task.objectives.base import Objective, mean_by_owner
from task.training.devices import upload
from task.vectors import softmax

LOG_ODDS_LIMIT = 16.0
RANK_CELLS = 2**18


class Classes(Objective):
    """Cross-entropy on logits. Labels are class numbers."""

    reads_text = True
    headline: ClassVar[str] = "accuracy"
    _weights: Tensor | None = None

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._weights is None:
            return nn.functional.cross_entropy(outputs, labels)
        # Over the batch size, not the batch's weights, which would cancel in a one-class batch.
        weights = upload(self._weights, outputs.device)
        return nn.functional.cross_entropy(outputs, labels, weights, reduction="sum") / len(labels)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        count = len(self.classes)
        bins = min(2048, max(64, RANK_CELLS // count))
        log_p = torch.from_numpy(outputs).double().log_softmax(1)
        log_odds = (
            (log_p - torch.log1p(-log_p.exp())).nan_to_num().clamp(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT)
        )
        places = ((log_odds.numpy() / LOG_ODDS_LIMIT + 1) / 2 * (bins - 1)).round().astype(np.int64)
        places += (2 * np.arange(count) + (labels[:, None] == np.arange(count))) * bins
        predicted = outputs.argmax(1)
        groups = (labels, predicted, labels[labels == predicted])
        return {
            # For each class: examples that have it, were predicted as it, and both.
            "counts": np.array([np.bincount(group, minlength=count) for group in groups]),
            # For each class: a histogram of its log-odds, over other examples and over its own.
            "ranks": np.bincount(places.ravel(), minlength=2 * count * bins).reshape(count, 2, -1),
            "loss": -log_p.numpy()[np.arange(len(labels)), labels].sum(),
        }

    def scores(self, tally: Arrays) -> dict[str, Any]:
        actual, predicted, correct = tally["counts"]
        seen = actual + predicted > 0
        scores = {
            "accuracy": correct.sum() / actual.sum(),
            "f1": np.mean(2 * correct[seen] / (actual + predicted)[seen]),
            "recall": {
                self.classes[c]: correct[c] / actual[c] for c in np.flatnonzero(actual).tolist()
            },
        }
        others, own = tally["ranks"].swapaxes(0, 1)
        pairs = others.sum(1) * own.sum(1)
        if pairs.any():
            ordered = (own * (others.cumsum(1) - others / 2)).sum(1)
            scores["auroc"] = np.mean(ordered[pairs > 0] / pairs[pairs > 0])
        return scores

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        chances = torch.from_numpy(outputs).softmax(1).amax(1).tolist()
        return {
            "label": [self.classes[best] for best in outputs.argmax(1)],
            "probability": [f"{chance:.6f}" for chance in chances],
        }

    def shaped(self, outputs: Tensor) -> Tensor:
        outputs = super().shaped(outputs)
        if len(self.classes) == 2 and outputs.shape[-1] == 1:
            # Against a logit of 0 for the first class, this is binary cross-entropy.
            return nn.functional.pad(outputs, (1, 0))
        return outputs

    def is_possible(self, tally: Arrays) -> bool:
        actual, predicted, correct = tally["counts"]
        return bool(
            ((correct >= 0) & (correct <= np.minimum(actual, predicted))).all()
            and (tally["ranks"] >= 0).all()
            and (tally["ranks"][:, 1].sum(1) == actual).all()
            and actual.sum() == predicted.sum() == tally["rows"]
        )

    def is_possible_score(self, headline: float) -> bool:
        return self.headline != "accuracy" or 0 <= headline <= 1

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes))

    def strata(self, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
        return labels

    def strata_names(self) -> list[str]:
        return list(self.classes)

    def mix(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return (outputs.log_softmax(2) + shares.log()[..., None]).logsumexp(0)

    def loss_and_slope(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._weights is not None or labels.ndim > 1:
            return super().loss_and_slope(outputs, labels)
        log_p = outputs.log_softmax(1)
        loss = nn.functional.nll_loss(log_p, labels)
        return loss, log_p.exp_().scatter_(1, labels[:, None], -1, reduce="add").div_(len(labels))

    def headlines(self, labels: np.ndarray, outputs: np.ndarray, owners: np.ndarray) -> Any:
        return mean_by_owner(outputs.argmax(1) == labels, owners)

    def balance(self, counts: Sequence[int]) -> None:
        each = torch.tensor(counts, dtype=torch.float32)
        self._weights = each.sum() / (each.count_nonzero() * each.clamp(min=1))

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return len(self.classes) - 1 - labels

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs)

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        return (outputs / temperature).softmax(1).amax(1)
