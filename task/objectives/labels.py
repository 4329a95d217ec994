"""`task.target=labels`: any number of names for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from task.data.nested import labels_in
from task.data.people import is_small, people_apart
from task.data.signature import sort_classes
from task.data.spellings import spelt_as
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.capabilities import Fitted
from task.objectives.defaults import TalliedRows

UNSEEN_SHARE = 1e-6
SCALES, OFFSETS = 2 ** np.arange(0, 7.1, 0.5), (0.0, 0.05, 0.1, 0.2, 0.35)
"""From a regression on 0 and 1 to logits."""


class Labels(Objective):
    """`task.target=labels`: binary cross-entropy, summed over the labels.

    A label is predicted if it is likelier than not.
    """

    reads_text = reads_lists = True
    headline: ClassVar[str] = "micro_f1"
    number_format: ClassVar[str] = ".6f"

    @classmethod
    def names(cls, cells: Sequence[str]) -> list[str]:
        return sort_classes({name for cell in cells for name in labels_in(cell)})

    def encode(self, cells: np.ndarray) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.classes)}
        own = self.names(list(cells))
        places |= {
            n: places[m] for n, m in zip(own, spelt_as(own, places), strict=True) if m in places
        }
        flags = np.zeros((len(cells), len(self.classes)), np.float32)
        for row, cell in zip(flags, cells, strict=True):
            row[[places[name] for name in ([cell] if cell in places else labels_in(cell))]] = 1
        return flags

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        total = nn.functional.binary_cross_entropy_with_logits(outputs, labels, reduction="sum")
        return total / len(labels)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        actual, predicted = labels > 0, outputs > 0
        return {
            "counts": np.array([each.sum(0) for each in (actual, predicted, actual & predicted)]),
            "exact": (actual == predicted).all(1).sum(),
        }

    def scores(self, tally: Arrays) -> dict[str, Any]:
        actual, predicted, correct = tally["counts"]
        seen = actual + predicted > 0
        each = 2 * correct[seen] / (actual + predicted)[seen]
        return {
            "micro_f1": 2 * correct.sum() / (actual + predicted).sum(),
            "macro_f1": each.sum() / np.float64(len(each)),
            "exact_match": tally["exact"] / tally["rows"],
            "label_f1": dict(zip(np.array(self.classes)[seen].tolist(), each, strict=True)),
        }

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        names = np.array(self.classes)
        return {"labels": [";".join(names[row > 0]) for row in outputs]}

    def protected(self, tally: Arrays, rows: TalliedRows) -> tuple[Arrays, bool]:
        people = np.array([people_apart(rows.persons, flags) for flags in rows.labels.T])
        if "counts" not in tally or not (is_thin := is_small(people, rows.min_rows)).any():
            return tally, False
        return tally | {"counts": np.where(is_thin, 0, tally["counts"])}, True

    def is_possible(self, tally: Arrays) -> bool:
        counts, rows = tally["counts"], tally["rows"]
        is_bounded = (counts >= 0).all() and (counts <= rows).all() and 0 <= tally["exact"] <= rows
        return bool(is_bounded and (counts[2] <= counts[:2]).all())

    def is_possible_score(self, score: float) -> bool:
        return self.metric == "loss" or 0 <= score <= 1

    def support(self, labels: np.ndarray) -> np.ndarray:
        return np.count_nonzero(labels, 0)

    def strata(self, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
        """A row's kind is its rarest label."""
        rarest = np.where(labels > 0, training.sum(0), np.inf).argmin(1)
        return np.where(labels.any(1), rarest, len(self.classes))

    def strata_names(self) -> list[str]:
        return [*self.classes, "no label"]

    def mix(self, outputs: Tensor, shares: Tensor) -> Tensor:
        yes, no = (nn.functional.logsigmoid(s * outputs) + shares.log()[..., None] for s in (1, -1))
        return yes.logsumexp(0) - no.logsumexp(0)

    def loss_and_slope(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss(outputs, labels), outputs.sigmoid_().sub_(labels).div_(len(labels))

    def calibrations(self, means: np.ndarray, explained: float) -> Sequence[tuple[float, Any]]:
        means = means.clip(UNSEEN_SHARE, 1 - UNSEEN_SHARE)
        prior = np.log(means / (1 - means))
        return [(s, prior - s * (means + c * (1 - 2 * means))) for s in SCALES for c in OFFSETS]

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, ::-1].copy()

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        return {"probabilities": outputs.sigmoid()}

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        names = dict(enumerate(self.classes))
        return {"problem_type": "multi_label_classification", "id2label": names}, 1.0, 0.0

    def regression_targets(self, labels: Tensor) -> Tensor:
        return labels

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        return torch.from_numpy(outputs).sigmoid().numpy()

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        """The probability of the likeliest set of labels."""
        return (outputs.abs() / temperature).sigmoid().prod(1)

    def probabilities(self, outputs: np.ndarray) -> Mapping[str, np.ndarray]:
        probabilities = self.soft_labels(outputs)
        return {f"probability_{name}": probabilities[:, n] for n, name in enumerate(self.classes)}

    def trees(self, inputs: np.ndarray, labels: np.ndarray, **settings: Any) -> Fitted:
        from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

        def logits(flags: np.ndarray) -> Fitted:
            if flags.min() == flags.max():  # trees need both kinds of row
                return lambda rows: np.full(len(rows), np.log(UNSEEN_SHARE) * (1 - 2 * flags[0]))
            trees = HistGradientBoostingClassifier(**settings).fit(inputs, flags)
            return trees.decision_function

        each = [*map(logits, labels.T)]
        return lambda rows: np.column_stack([of(rows) for of in each]).astype(np.float32)
