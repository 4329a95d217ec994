"""`task.target=class`: one of several names for each row."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from task.data.people import is_small, people_by, smoothed
from task.files import Arrays
from task.objectives import class_scores
from task.objectives.base import Objective
from task.objectives.capabilities import Fitted, Likelihood
from task.objectives.defaults import TalliedRows, mean_by_owner
from task.objectives.events import event_of
from task.vectors import softmax

UNSEEN_COUNT = 0.5
"""Stands in for a count of 0, whose logarithm would make a loss infinite."""
UNSEEN_SHARE = 1e-6
SCALES = 2 ** np.arange(-1, 10.1, 0.25)
"""From a regression on one-hot labels to logits."""


class Classes(Objective):
    """`task.target=class`: cross-entropy on logits. Labels are class numbers."""

    reads_text = True
    headline: ClassVar[str] = "accuracy"
    lower_is_better: ClassVar[Sequence[str]] = ("brier", "calibration_error")
    number_format: ClassVar[str] = ".6f"
    _weights: Tensor | None = None

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._weights is None:
            return nn.functional.cross_entropy(outputs, labels)
        # Over the batch size, not the batch's weights, which would cancel in a one-class batch.
        weights = self._weights_on(outputs.device).to(outputs.dtype)
        return nn.functional.cross_entropy(outputs, labels, weights, reduction="sum") / len(labels)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        return class_scores.tally(labels, self.logits(outputs), outputs.argmax(1))

    def scores(self, tally: Arrays) -> dict[str, Any]:
        return class_scores.scores(tally, self.classes, self.has_event)

    def cells(self, labels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return class_scores.cells(labels, outputs)

    def cell_scores(self, counts: np.ndarray) -> dict[str, Any]:
        return class_scores.cell_scores(counts, self.has_event)

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        probabilities, chosen = self.class_probabilities(outputs), outputs.argmax(1)
        return {
            "label": [self.classes[best] for best in chosen],
            "probability": probabilities[np.arange(len(chosen)), chosen],
            **self._risks(probabilities),
        }

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """A class's weight in the loss multiplies its odds in the outputs, and this undoes that.

        The predicted class stays the highest output's, since that is what the weights are for.
        """
        return outputs + self._correction().astype(outputs.dtype) if self.class_weights else outputs

    def class_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return torch.from_numpy(self.logits(outputs)).softmax(1).numpy()

    def _correction(self) -> np.ndarray:
        return -np.log(self.class_weights or 1.0)

    @functools.cached_property
    def event(self) -> int | None:
        """The class whose probability is the `risk`."""
        return 1 if self.has_event else event_of(self.classes)

    def _risks(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        """Of two classes with no known event, a bare `risk` could be taken for the other's."""
        if self.event is not None:
            return {"risk": probabilities[:, self.event]}
        names = self.classes if len(self.classes) == 2 else []
        return {f"risk_of_{name}": probabilities[:, n] for n, name in enumerate(names)}

    def curves(self, tally: Arrays) -> Mapping[str, Any]:
        return class_scores.curves(tally)

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        if len(counts) != len(self.classes):  # private sites do not tell them
            return None
        return np.log(np.maximum(counts, UNSEEN_COUNT))

    def shaped(self, outputs: Tensor) -> Tensor:
        outputs = super().shaped(outputs)
        if len(self.classes) == 2 and outputs.shape[-1] == 1:
            # Against a logit of 0 for the first class, this is binary cross-entropy.
            return nn.functional.pad(outputs, (1, 0))
        return outputs

    def protected(self, tally: Arrays, rows: TalliedRows) -> tuple[Arrays, bool]:
        labels, outputs, persons, min_rows = rows
        if is_small(people_by(persons, labels, len(self.classes)), min_rows).any():
            by_class = tally.keys() & {"counts", "ranks", "calibration"}
            return tally | {name: np.zeros_like(tally[name]) for name in by_class}, True
        smooth = functools.partial(smoothed, persons=persons, min_rows=min_rows)
        found = class_scores.histograms(labels, self.logits(outputs), smooth)
        return tally | {name: found[name] for name in tally.keys() & found.keys()}, False

    def is_possible(self, tally: Arrays) -> bool:
        actual, predicted, correct = tally["counts"]
        return bool(
            ((correct >= 0) & (correct <= np.minimum(actual, predicted))).all()
            and (tally["ranks"] >= 0).all()
            and (tally["ranks"][:, 1].sum(1) == actual).all()
            and actual.sum() == predicted.sum() <= tally["rows"]
            and 0 <= tally["correct"] - correct.sum() <= tally["rows"] - actual.sum()
        )

    def is_possible_score(self, score: float) -> bool:
        return self.metric != "accuracy" or 0 <= score <= 1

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

    def stacked_losses_and_slopes(
        self, outputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`loss_and_slope` of many batches, given each row's share of its own."""
        if (weights := self.row_weights(labels)) is not None:
            shares = shares * weights
        log_p, places = outputs.log_softmax(2), labels[..., None]
        losses = -(log_p.gather(2, places)[..., 0] * shares).sum(1)
        return losses, log_p.exp_().scatter_(2, places, -1, reduce="add").mul_(shares[..., None])

    def headlines(self, labels: np.ndarray, outputs: np.ndarray, owners: np.ndarray) -> Any:
        return mean_by_owner(outputs.argmax(1) == labels, owners)

    def balance(self, counts: Sequence[int]) -> None:
        each = torch.tensor(counts, dtype=torch.float32)
        self._weights = each.sum() / (each.count_nonzero() * each.clamp(min=1))
        self._placed: dict[torch.device, Tensor] = {}

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return len(self.classes) - 1 - labels

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        if not self.class_weights:
            return {"probabilities": outputs.softmax(1)}
        logits = outputs + torch.tensor(self._correction()).to(outputs)
        return {"probabilities": logits.softmax(1), "class": outputs.argmax(1)}

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        names, shift = dict(enumerate(self.classes)), self._correction()
        return {"problem_type": "single_label_classification", "id2label": names}, 1.0, shift

    def regression_targets(self, labels: Tensor) -> Tensor:
        return nn.functional.one_hot(labels, len(self.classes))

    def row_weights(self, labels: Tensor) -> Tensor | None:
        return None if self._weights is None else self._weights_on(labels.device)[labels]

    def _weights_on(self, device: torch.device) -> Tensor:
        """They stay there, since a captured step cannot copy them again."""
        assert self._weights is not None
        if device not in self._placed:
            self._placed[device] = self._weights.to(device)
        return self._placed[device]

    def calibrations(self, means: np.ndarray, explained: float) -> Sequence[tuple[float, Any]]:
        """The shift is the same for equally common classes. For two classes it is that of
        discriminant analysis, which a rare event needs."""
        prior = np.log(means.clip(UNSEEN_SHARE))
        return [(scale, prior - scale * (1 - explained) * means) for scale in SCALES]

    def likelihood(self) -> Likelihood:
        return Likelihood(
            [f"{name} vs {self.classes[0]}" for name in self.classes[1:]], "odds_ratio"
        )

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs)

    def probabilities(self, outputs: np.ndarray) -> Mapping[str, np.ndarray]:
        probabilities = self.class_probabilities(outputs)
        return {f"probability_{name}": probabilities[:, n] for n, name in enumerate(self.classes)}

    def trees(self, inputs: np.ndarray, labels: np.ndarray, **settings: Any) -> Fitted:
        from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

        weights = None if self._weights is None else self._weights.numpy()[labels]
        trees = HistGradientBoostingClassifier(**settings).fit(inputs, labels, weights)

        def outputs(rows: np.ndarray) -> np.ndarray:
            probabilities = np.zeros((len(rows), len(self.classes)), np.float32)
            probabilities[:, trees.classes_] = trees.predict_proba(rows)
            return np.log(probabilities.clip(min=np.finfo(np.float32).tiny))

        return outputs

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        return (outputs / temperature).softmax(1).amax(1)
