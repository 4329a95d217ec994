"""Take a client's round again without its drift correction, if that correction ran away.

Let u and v be the updates with and without the offset, and push = reach * |offset|. Then

    |u|² > |v|² + push²   the round was long, where a correction should cancel drift
    |u - v| > push        the offset was amplified, which stable steps on a convex loss never do

If both hold, v is sent. Otherwise u would become the client's next offset, which is amplified
again, and in a few rounds the model is lost. The server then halves everyone's correction, and
restores it over the rounds in which no client withdraws. The rule is ours.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from conf import schema
from strategies.base.client import Client
from strategies.base.replies import Role, mean_statistic
from strategies.base.strategy import Strategy
from task.models.weights import Weights
from task.training.sgd import Correction
from task.training.trainer import Trained
from task.vectors import square

WITHDREW = "withdrew"
"""The statistic that is 1 if a client's update is the uncorrected one."""
STRENGTH = "correction_strength"
"""The share of the correction that clients apply. It is stored and sent only once it has fallen."""
RECOVERY = 0.05
SLACK = 1.1
"""On the second condition, which a single step meets with equality."""


class SafeguardSettings(schema.Settings):
    safeguard: bool = False
    """Whether a client takes its round again without the correction, if that carried it further
    than any convex loss could, and the server then weakens it for a while.
    False gives the paper's rule."""


class SafeguardedClient(Client):
    offset: np.ndarray
    """What the round adds to each gradient. `correction` sets it, and withdrawing makes it 0."""
    withdrew = False

    @abstractmethod
    def without_offset(self) -> Correction: ...

    def local_round(self, start: Weights, correction: Correction) -> Trained:
        corrected = self.train(start, correction)
        # DP-SGD's clipping bounds the variates, and a second round would be a second release.
        if not self.settings.safeguard or self.context.is_noised:
            return corrected
        moved, pushed = _length(corrected.update), corrected.reach * _length(self.offset)
        # The last uncorrected length stands in for this round's, which would double the work.
        usual = self.state.get("uncorrected_length")
        if usual is None:
            self.state["uncorrected_length"] = moved + pushed
            return corrected
        if not pushed or moved <= math.hypot(usual, pushed):
            return corrected
        plain = self.train(start, self.without_offset())
        length = _length(plain.update)
        self.state["uncorrected_length"] = min(length, moved)
        is_amplified = _length(corrected.update - plain.update) > SLACK * pushed
        if moved <= math.hypot(length, pushed) or not is_amplified:
            return corrected
        self.offset, self.withdrew = np.zeros_like(self.offset), True
        return plain


class Safeguarded(Strategy):
    sends: ClassVar[Mapping[str, Role]] = {
        "update": Role.UPDATE,
        "variate_change": Role.VARIATE,
        WITHDREW: Role.STATISTIC,
    }
    _has_warned = False

    def strength(self) -> dict[str, float]:
        return {STRENGTH: self.state[STRENGTH]} if STRENGTH in self.state else {}

    def heed_withdrawals(self) -> None:
        self.notes |= self.strength()
        strength = self.state.pop(STRENGTH, 1.0)
        replies = self.coordinator.accepted  # a robust rule's median would hide a few
        share = mean_statistic(replies, WITHDREW)
        if share < min((r.cohort_share for r in replies), default=1) / 2:  # masking rounds it
            if strength + RECOVERY < 1:
                self.state[STRENGTH] = strength + RECOVERY
            return
        self.state[STRENGTH] = strength / 2
        self.notes["uncorrected_share"] = share
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("undrift").warning(
                "Round %d: the drift correction ran away at clients with %.0f%% of the round's "
                "rows, so they trained without it, and it is weakened for a while "
                "(strategy.safeguard). Each such round has uncorrected_share in metrics.jsonl",
                *(self.round, 100 * share),
            )


def _length(vector: np.ndarray) -> float:
    squared = square(vector)
    return math.inf if math.isnan(squared) else math.sqrt(squared)
