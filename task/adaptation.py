"""Adapt at the highest of a few rates that does a client no harm, or else not at all."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from task.data.examples import Examples
from task.data.splitting import FOLDS, units_of
from task.models.weights import Weights
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import tally_of
from task.predictor import Predictor
from task.training.trainer import Trainer

RATE_FACTORS = (1, 1 / 4, 1 / 16, 1 / 64, 0)
"""Of the rate, in the order that they are tried. 0 is the model as it came."""
TOLERANCE = 0.5
"""How far the mean prediction may overshoot, in standard errors of the observed mean."""


class Adaptation:
    """`attempt` trains at a share of the rate. There may be no `validation` rows."""

    def __init__(
        self,
        trainer: Trainer,
        start: Weights,
        attempt: Callable[[float], Weights],
        training: Examples,
        validation: Examples,
    ) -> None:
        self._trainer, self._training, self._validation = trainer, training, validation
        self._model = cache(lambda share: attempt(share) if share else start)
        self._held_out = cache(lambda share: trainer.predict(self._model(share), self._validation))
        self._fits = cache(self._fits_training_rows)
        self._before = trainer.predict(start, training)
        self.share = self._pick(np.arange(len(self._validation)))
        # If even the lowest rate diverges, the caller reports it.
        is_lost = not self.share and not np.isfinite(self._model(RATE_FACTORS[-2]).trainable).all()
        self.weights = self._model(RATE_FACTORS[-2] if is_lost else self.share)

    def chose(self, predictor: Predictor) -> bool:
        """Whether validation rows took part in choosing this predictor."""
        return bool(len(self._validation)) and predictor.is_only(self.weights)

    def validation_outputs(self) -> np.ndarray:
        """Predict each validation row by the model that the other rows would have picked.

        The picked model's own score on them is too good, and could never show that adapting hurts.
        """
        outputs, folds = self._held_out(self.share).copy(), units_of(self._validation) % FOLDS
        for is_left_out in (folds == fold for fold in np.unique(folds)):
            share = self._pick(np.flatnonzero(~is_left_out))
            outputs[is_left_out] = self._held_out(share)[is_left_out]
        return outputs

    def _pick(self, rows: np.ndarray) -> float:
        for share in RATE_FACTORS[:-1]:
            if self._fits(share) and (
                not len(rows) or self._score(share, rows) >= self._score(0, rows)
            ):
                return share
        return 0

    def _score(self, share: float, rows: np.ndarray) -> tuple[float, float]:
        """Return the run's metric where these rows define it, and then the loss for ties."""
        objective, labels = self._trainer.objective, self._validation.labels[rows]
        scored = ScoredRows(objective, labels, self._held_out(share)[rows])
        return scored.merit(scored.scores.get(objective.metric, 0.0))

    def _fits_training_rows(self, share: float) -> bool:
        objective, labels = self._trainer.objective, self._training.labels
        after = self._trainer.predict(self._model(share), self._training)
        if not np.isfinite(after).all():
            return False
        old, new = (tally_of(objective, labels, given)["loss"] for given in (self._before, after))
        return bool(new <= old) and not self._overshoots(after)

    def _overshoots(self, after: np.ndarray) -> bool:
        """Whether the mean prediction has left the span from where it began to the observed mean.

        The loss's slope in an output is that output's error, such as the risk less the outcome.
        """
        objective, labels = self._trainer.objective, torch.tensor(self._training.labels)
        if not objective.offers("regression_targets"):  # its outputs may not predict the labels
            return False
        old, new = (
            objective.loss_and_slope(torch.tensor(outputs), labels)[1].double().numpy()
            for outputs in (self._before, after)
        )
        middle, error = old.sum(0) / 2, np.linalg.norm(old - old.mean(0))
        return bool(
            np.linalg.norm(new.sum(0) - middle) > np.linalg.norm(middle) + TOLERANCE * error
        )
